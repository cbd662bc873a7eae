from hcedge.cli import main

main(prog_name="hcedge")

"""The machine that hcedge runs on: its cores, files, terminal, threads and forks."""

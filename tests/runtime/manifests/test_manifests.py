import csv
import io
import json
import math
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcedge import Manifest, ManifestError
from hcedge.manifests import Columns, records
from hcedge.manifests.sources import list_memes

EXPECTED = [("007", "img/a.png", 'Tea, "milk"; cake', True), ("008", "img/b.png", "NA", False)]
ROWS = [{"id": i, "img": image, "text": text, "label": int(label)} for i, image, text, label in EXPECTED]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(separator=",", header=("id", "img", "text", "label"), rows=ROWS):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([header, *(row.values() for row in rows)])
    return buffer.getvalue()


def manifest_of(folder, text, name="memes.csv", **columns):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Manifest(folder / name, Columns(**columns))


FORMS = {
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.txt": LINES.rstrip(),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "from_jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "words.jsonl": LINES.replace('"label": 1', '"label": true').replace('"label": 0', '"label": "False"'),
    "decimals.jsonl": LINES.replace('"label": 1', '"label": 1.0'),
    "exponents.csv": table().replace(",1\r", ",1E+00\r").replace(",0\r", ',"0,00"\r'),
    "backslashes.jsonl": LINES.replace("img/", "img\\\\"),
    "plain.csv": table(),
    "semicolons.csv": "\ufeffsep=;\r\n" + table(";"),
    "tabs.tsv": table("\t"),
    "unicode_text.txt": table("\t").encode("utf-16"),
    "big_endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "unquoted.tsv": "id\timg\ttext\tlabel\n" + "".join("\t".join(map(str, row.values())) + "\n" for row in ROWS),
    "mac.csv": table().replace("\r\n", "\r"),
    "titled.csv": "Memes, week 3,,\n\n" + table() + ",,,\n\n",
    "named.csv": table(header=("ID", "File Name", "Caption", " Label ")),
    "padded.csv": table().replace("\r\n", ",,\r\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_ordinary_form_reads_the_same(tmp_path, name):
    manifest = manifest_of(tmp_path, FORMS[name], name)
    read = [(meme.id, meme.image, meme.caption, label) for meme, label in zip(manifest, manifest.truth(), strict=True)]
    assert read == [(identity, tmp_path / image, text, label) for identity, image, text, label in EXPECTED]


@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")), min_size=1, max_size=5),
    st.sampled_from(["jsonl", "json", ",", ";", "\t"]),
)
def test_any_caption_survives_the_round_trip(tmp_path_factory, captions, form):
    if form == "\t":  # A tab and a line break in one cell would be taken for swallowed rows.
        captions = [caption.replace("\t", "") if {"\n", "\r"} & set(caption) else caption for caption in captions]
    rows = [{"img": "a.png", "text": f"x{caption}"} for caption in captions]
    if form.startswith("json"):
        text = json.dumps(rows) if form == "json" else "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    else:
        text = table(form, ("img", "text"), rows)
    manifest = manifest_of(tmp_path_factory.mktemp("round"), text, "memes")
    assert [meme.caption for meme in manifest] == [row["text"] for row in rows]


@pytest.mark.parametrize("chunk", range(1, 24))
def test_json_reads_the_same_wherever_a_read_ends(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    rows = [{"img": "é\U0001f375.png", "text": "tea " * 9, "a": [True, None], "b": -math.inf, "label": 1e-30}] * 3
    read = list(manifest_of(tmp_path, json.dumps(rows, indent=1), "memes.json"))
    assert [meme.fields for meme in read] == [rows[0] | {"b": None, "label": "1e-30"}] * 3
    assert [meme.line for meme in read] == [2, 12, 22]


def test_records_may_straddle_the_read_buffer(tmp_path):
    rows = [{"img": f"{i}.png", "text": "tea " * (i % 90)} for i in range(3000)]
    manifest = manifest_of(tmp_path, json.dumps(rows, indent=1), "big.json")
    assert [(meme.caption, meme.line) for meme in manifest] == [(row["text"], 2 + 4 * i) for i, row in enumerate(rows)]


@pytest.mark.parametrize("is_array", [False, True])
def test_missing_empty_and_numeric_captions_differ(tmp_path, is_array):
    values = ["null", "NaN", '""', "123", "1.50", '": NaN, {"', r'"a\": NaN}"', r'"cut \ud83d short"']
    objects = ['{"img": "a"}', *(f'{{"img": "a", "text": {value}}}' for value in values)]
    text = f"[{', '.join(objects)}]" if is_array else "\n".join(objects)
    expected = [None, None, None, "", "123", "1.50", ": NaN, {", 'a": NaN}', "cut \ud83d short"]
    assert [meme.caption for meme in manifest_of(tmp_path, text)] == expected
    assert [meme.caption for meme in manifest_of(tmp_path, "img,text\na,\nb,123\n")] == [None, "123"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("m.jsonl", LINES + '{"img": "c.png", \n' + LINES, "m.jsonl, line 3: not valid JSON"),
        ("m.jsonl", LINES + "\n42\n", "line 4: expected an object"),
        ("m.jsonl", '{"picture": "a.png"}', "line 1: no image column"),
        ("m.jsonl", '{"img": "a.png", "text": ["a"]}', "line 1: the caption must be text"),
        ("m.json", json.dumps(ROWS)[:-1], "not closed"),
        ("m.json", '[\n{"img": "a"},\n{"img": b}]', "line 3: not valid JSON"),
        ("m.json", '[\n{"img": "a"},\n42]', "expected an object"),
        ("m.jsonl", "\n", "lists no memes"),
        ("m.csv", "img,text\na.png,fine\nb.png,tea, and cake\n", "line 3: 3 cells under 2"),
        ("m.csv", 'img,text\na.png,"never closed\nb.png,tea\n', "line 2: unexpected end"),
        ("m.csv", 'img,text\na.png,"tea\nb.png,cake"\n', "line 2: a quote opens here and closes on line 3"),
        ("m.tsv", 'img\ttext\tlabel\na\t"tea\nb\tcake"\t1\n', "line 2: a quote opens here and closes on line 3"),
        ("m.csv", "img,text,caption\na,b,c\n", "both 'text' and 'caption'.*--caption-column"),
        ("m.csv", "img,text,Text\na,b,c\n", "two columns"),
        ("m.csv", "a.png,tea\n", "no header"),
        ("m.csv", "img,text\na.png,café\n".encode("cp1252"), "not UTF-8"),
        ("m.csv", "img,text\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_malformed_manifest_names_the_place_and_the_cause(tmp_path, name, text, cause):
    with pytest.raises(ManifestError, match=cause):
        len(manifest_of(tmp_path, text, name))


def test_columns_can_be_named_and_must_then_exist(tmp_path):
    text = "picture,words,text\na.png,tea,no\n"
    assert next(iter(manifest_of(tmp_path, text, image="Picture", caption="words"))).caption == "tea"
    with pytest.raises(ManifestError, match="no column 'wrods'"):
        len(manifest_of(tmp_path, text, image="picture", caption="wrods"))


@pytest.mark.parametrize("words", ["Time for some tea", "下午三点喝茶时间"])
def test_an_unused_column_of_sentences_is_named(tmp_path, caplog, words):
    len(manifest_of(tmp_path, f"img,source,ocr,label\nmy new meme.png,a forum,{words},not at all\n"))
    assert "sentences in 'ocr'. " in caplog.text


def test_an_unused_column_of_sentences_in_parquet_is_named(tmp_path, caplog):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pa.table({"image": [b"bytes"], "words": ["Time for some tea"]}), tmp_path / "memes.parquet")
    assert len(list_memes(tmp_path / "memes.parquet")) == 1
    assert "sentences in 'words'. " in caplog.text


def test_labels_are_never_guessed(tmp_path):
    def truth(*labels, **columns):
        return manifest_of(tmp_path, "img,label\n" + "".join(f"a,{x}\n" for x in labels), **columns).truth().tolist()

    assert truth("Odd", "fine", "odd", positive=("odd",)) == [True, False, True]
    assert truth(0, 1, 2, positive=("1", "2")) == [False, True, True]
    assert truth("a", "b", "c", positive=("a",), negative=("b", "c")) == [True, False, False]
    for labels, columns in [((0, 1, 2), {}), ((0, 1, 0.5), {}), ((0, 1, ""), {}), ("abc", {"positive": ("a",)})]:
        with pytest.raises(ManifestError, match="line 4"):
            truth(*labels, **columns)


def test_a_folder_lists_all_but_hidden_files_and_notes(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("b.png", "a", "more/c.JPG", ".DS_Store", "notes.txt"):
        (tmp_path / name).touch()
    assert [meme.id for meme in Manifest(tmp_path)] == ["a", "b.png", "more/c.JPG"]


@pytest.mark.parametrize("form", ["lines", "array"])
def test_a_long_manifest_is_never_in_memory_whole(tmp_path, form):
    rows = [{"img": "a.png", "text": "tea " * 1000}] * 1000
    manifest = manifest_of(tmp_path, json.dumps(rows) if form == "array" else "\n".join(map(json.dumps, rows)))
    next(iter(manifest))
    tracemalloc.start()
    try:
        assert len(manifest) == 1000
        assert tracemalloc.get_traced_memory()[1] < manifest.path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@given(st.lists(st.text('"ab ', max_size=6), min_size=1, max_size=6))
def test_quotes_in_a_plain_tsv_never_move_a_row_or_a_label(tmp_path_factory, captions):
    text = "img\ttext\tlabel\n" + "".join(f"{row}\t{caption}\t{row % 2}\n" for row, caption in enumerate(captions))
    read = list(manifest_of(tmp_path_factory.mktemp("tsv"), text, "memes.tsv"))
    assert [(meme.id, meme.label) for meme in read] == [(str(row), str(row % 2)) for row in range(len(captions))]
    assert [(meme.caption or "").replace('"', "").split() for meme in read] == [
        caption.replace('"', "").split() for caption in captions
    ]


def test_a_plain_tsv_keeps_its_quotes(tmp_path):
    text = 'img\ttext\na.png\t"tea time\nb.png\tcake\nc.png\tshe said"\n'
    assert [meme.caption for meme in manifest_of(tmp_path, text)] == ['"tea time', "cake", 'she said"']


def test_a_folders_metadata_gives_captions_and_labels(tmp_path):
    for name in ("train/a.png", "train/more/b.png", "train/unlisted.png", "test/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    manifest_of(tmp_path, "file_name,text,label\na.png,tea,0\n./more/b.png,cake,1\n", "train/metadata.csv")
    manifest_of(tmp_path, '{"file_name": "a.png", "text": "jam", "label": "?"}', "test/metadata.jsonl")
    assert [(meme.id, meme.image, meme.caption, meme.label) for meme in Manifest(tmp_path)] == [
        (name, tmp_path / name, caption, label)
        for name, caption, label in [
            ("test/a.png", "jam", "?"),
            ("train/a.png", "tea", "0"),
            ("train/more/b.png", "cake", "1"),
            ("train/unlisted.png", None, None),
        ]
    ]
    with pytest.raises(ManifestError, match=r"test/metadata\.jsonl, line 1: the label"):
        Manifest(tmp_path).truth()
    (tmp_path / "test/metadata.csv").touch()
    with pytest.raises(ManifestError, match="has both"):
        len(Manifest(tmp_path))


@pytest.mark.parametrize(("folder_form", "file_form"), [("NFC", "NFC"), ("NFD", "NFD"), ("NFC", "NFD")])
@pytest.mark.parametrize("written_form", ["NFC", "NFD"])
def test_a_name_is_found_in_either_unicode_normalisation(tmp_path, folder_form, file_form, written_form):
    path = tmp_path / unicodedata.normalize(folder_form, "thé") / unicodedata.normalize(file_form, "café 차.png")
    path.parent.mkdir()
    path.write_text("found")
    name = unicodedata.normalize(written_form, "thé/café 차.png")
    (meme,) = manifest_of(tmp_path, f"img\n{name}\n")
    assert (meme.id, meme.image.read_text()) == (name, "found")


def test_images_may_lie_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pictures").mkdir()
    manifest = manifest_of(tmp_path, "img\na.png\n/srv/b.png\n", image_root="pictures")
    assert [str(meme.image) for meme in manifest] == [str(tmp_path / "pictures/a.png"), "/srv/b.png"]
    with pytest.raises(ManifestError, match="image root pictrues is not a folder"):
        Columns(image_root="pictrues")

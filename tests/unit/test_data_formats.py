"""Every format and dialect gives the tokens of the same rows in JSON Lines."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import signal
from multiprocessing import active_children, get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command import run
from hub import NAME, serve
from hypothesis import given
from hypothesis import strategies as st
from test_data import SAVED_AS, rows
from test_data_chat import CALL, PLAIN, THINKING, TIDE, WITH_TOOLS, assistant, user

from ntp_ext import textfile
from ntp_ext.cli.training import demo
from ntp_ext.data import cache, formats, reader
from ntp_ext.data.hub import HubDataset
from ntp_ext.data.parallel import parallel_map
from ntp_ext.data.reader import SampleReader
from ntp_ext.data.rows import parse_columns

PAIRS = [("Tide?", "High."), ('Zoë, "when";\nor\tnot?', "2024-01-01"), ("007", "NA")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHATS = [{"messages": [user(prompt), assistant(completion)]} for prompt, completion in PAIRS]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(delimiter=",", header=("prompt", "completion"), rows=PAIRS):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [header, *rows]
    )
    return text.getvalue()


def arrow(writer, rows=ROWS):
    data, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(sink, data.schema) as file:
        file.write_table(data)
    return sink.getvalue()


@pytest.fixture(scope="module")
def tokenizer():
    return demo.tokenizer()


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(files, path=None, template=PLAIN, **columns):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        tokenizer.chat_template = template
        return SampleReader(tokenizer, 257, 99, columns=columns).read(tmp_path / (path or name))

    return read


@pytest.fixture
def clean(read):
    return read({"clean.jsonl": lines(CHATS)}).checksum()


SHAREGPT = [
    {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
    for q, a in PAIRS
]
FILES = {
    "prompts.jsonl": lines(ROWS),
    "sharegpt.jsonl": lines(SHAREGPT),
    "roles.jsonl": lines({"conversations": chat["messages"]} for chat in CHATS),
    "alpaca.jsonl": lines({"instruction": q, "input": "", "output": a} for q, a in PAIRS),
    "trl.jsonl": lines({"prompt": [user(q)], "completion": [assistant(a)]} for q, a in PAIRS),
    "indented.json": json.dumps(CHATS, indent=2) + "\n",
    "one-line.json": json.dumps(SHAREGPT) + "\n",
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "typed.csv": table(header=(" Prompt", "COMPLETION ", ""), rows=[(*p, "") for p in PAIRS]),
    "spaced.csv": table("|").replace("|", ", "),
    "empty-rows.csv": ",\n" + table() + ",\n\n",
    "nested.csv": table(header=["messages"], rows=[[json.dumps(c["messages"])] for c in CHATS]),
}
BINARY = {
    "a.parquet": arrow(pq.ParquetWriter),
    "parquet": arrow(pq.ParquetWriter, CHATS),
    "a.arrow": arrow(pa.ipc.new_stream, SHAREGPT),
    "a.feather": arrow(pa.ipc.new_file),
    "a.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "a.csv.bz2": bz2.compress(table().encode("utf-16")),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pa.compress(lines(ROWS).encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_a_text_format_reads_alike_however_it_is_saved(read, clean, name):
    for saved in str.encode, *SAVED_AS.values():
        assert read({name: saved(FILES[name])}).checksum() == clean


@pytest.mark.parametrize("name", BINARY)
def test_a_binary_format_reads_alike_unless_it_is_cut_short(read, clean, name):
    assert read({name: BINARY[name]}).checksum() == clean
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        read({name: BINARY[name][:-20]})


def test_an_indented_array_of_two_chats_has_twelve_targets(read):
    assert read({"a.json": json.dumps([{"messages": TIDE}] * 2, indent=2)}).target_count == 12


@pytest.mark.parametrize("path", ["shards", "shards/part-*", "sh*/**/part-*"])
def test_shards_are_read_in_the_order_of_their_numbers(read, clean, path):
    files = {"part-2.jsonl": lines(ROWS[:1]), "part-10.parquet": arrow(pq.ParquetWriter, ROWS[1:])}
    files |= {"README.md": "Rows.", "state.json": "{}", "._part-2.jsonl": "\0"}
    samples = read({f"shards/{name}": content for name, content in files.items()}, path)
    assert samples.checksum() == clean
    assert ("left out 2 of the files" in "".join(samples.notes)) == (path == "shards")


def test_each_text_in_a_folder_is_a_stream_of_its_own(read):
    samples = read({"d/a.txt": "a" * 99, "d/b.txt": "bbb"}, "d")
    assert list(map(len, rows(samples))) == [99, 4] and len(set(rows(samples)[1][:3])) == 1


@pytest.mark.parametrize(
    ("files", "path", "cause"),
    [
        ({"d/train.csv": table(), "d/test.csv": table()}, "d", "has several splits"),
        ({"d/README.md": "."}, "d", "has no file that ends in"),
        ({"a.csv": table()}, "*.tsv", "no file matches"),
        ({"a.csv": table() + "a,b,c\n"}, None, r"a\.csv, line 6: not CSV \(3 cells under 2"),
        ({"a.csv": table() + "a\n"}, None, r"a\.csv, line 6: not CSV \(1 cells under 2"),
        ({"a.csv": table() + '"a,b\nc,d\n'}, None, r"a\.csv, line 6: not CSV"),
        ({"a.csv": table().encode("cp1252")}, None, r"a\.csv, line 3: not UTF-8"),
        ({"a.csv": table(header="qa")}, None, r"header: .* found \['q', 'a'\].* --column"),
        ({"a.csv": "text,Text\na,b\n"}, None, 'line 1: two columns are named "text"'),
        ({"a.csv": "id,type,body\n1,text,a\n2,text,b\n"}, None, r"found \['id', 'type', 'body'"),
        ({"a.parquet": "version https://git-lfs\n"}, None, "neither Parquet nor Arrow"),
        ({"a.csv": "text\n"}, None, "has no rows"),
        ({"a.json": '[\n{"text": "a"},\n{"text": }]'}, None, r"a\.json, line 3: not JSON"),
        ({"a.json": '[{"text": "a"}, "b"]'}, None, r"a\.json, row 2: expected a JSON object"),
        ({"a.json": '{"prompt": "a", "completion": 4}'}, None, '"completion" must be a string'),
        (
            {"a.parquet": arrow(pq.ParquetWriter, [{"input_ids": [1, n]} for n in (2, 999)])},
            None,
            r"a\.parquet, row 2: token 999",
        ),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_bad_data_is_refused_by_place_and_cause(read, files, path, cause):
    with pytest.raises(ValueError, match=cause):
        read(files, path)


def test_what_is_left_out_is_counted(read, clean):
    samples = read({"a.csv": "Tides of 2024,\n" + table() + "Unanswered?,\nprompt,completion\n"})
    assert samples.checksum() == clean
    assert "left out 1 of the rows" in samples.notes[0]
    assert "left out 2 of the lines" in samples.notes[1]
    alone = [{"messages": [{"role": role, "content": "Hm."}]} for role in ("system", "user")]
    samples = read({"a.jsonl": lines([*alone, *CHATS])})
    assert samples.checksum() == clean and "left out 2 of the rows" in samples.notes[0]


def test_other_column_names_are_mapped(read, clean):
    others = [{"Q": q, "A": a, "text": "is not meant"} for q, a in PAIRS]
    columns = parse_columns(["prompt=Q", "completion=A"])
    for file in {"a.jsonl": lines(others)}, {"a.parquet": arrow(pq.ParquetWriter, others)}:
        assert read(file, **columns).checksum() == clean
    assert read({"a.csv": table(header="qa")}, **columns).checksum() == clean
    assert 'no row has "x"' in read({"a.csv": table()}, system="x").notes[0]
    with pytest.raises(ValueError, match="--column takes NAME=YOURS"):
        parse_columns(["body=text"])


def test_all_parts_of_a_dialect_become_messages(read):
    talk = [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c\n\nd")]
    alpaca = {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d"}
    context = [*talk[:2], assistant("b", weight=0), talk[3]]
    called = [user("q"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "2"}]
    turns = zip(
        ("human", "function_call", "observation", "gpt"),
        ("q", json.dumps(CALL["function"]), "2", "e"),
        strict=True,
    )
    for row, messages in [
        (alpaca | {"output": "e"}, talk),
        ({"prompt": talk, "completion": [assistant("e")]}, context),
        ({"conversations": [{"from": who, "value": what} for who, what in turns]}, called),
    ]:
        same = {"messages": [*messages, assistant("e")]}
        ours, theirs = (read({"a": lines([each])}, None, WITH_TOOLS) for each in (row, same))
        assert ours.checksum() == theirs.checksum()


def test_a_struct_does_not_give_a_tool_call_the_arguments_of_others(read):
    calls = ({"function": {"name": "f", "arguments": {key: 1}}} for key in "ab")
    chats = [{"messages": [user("q"), assistant("", tool_calls=[call])]} for call in calls]
    files = {"a.parquet": arrow(pq.ParquetWriter, chats)}, {"a.jsonl": lines(chats)}
    assert len({str(read(file, template=WITH_TOOLS).checksum()) for file in files}) == 1


def learnt(samples, tokenizer):
    return [
        tokenizer.decode(each) for each in (samples.tokens, samples.tokens[samples.labels >= 0])
    ]


def test_without_a_template_a_completion_follows_its_prompt(read, tokenizer):
    samples = read({"a.jsonl": lines(ROWS[:1])}, template=None)
    assert learnt(samples, tokenizer) == ["Tide?High.<|end|>", "High.<|end|>"]
    assert "no chat template" in samples.notes[0]


@pytest.mark.parametrize(
    ("answer", "written"),
    [("High.", "High."), ("<think>\nHm.</think>High.", "Hm.</think>High."), ("a</think>b",) * 2],
)
def test_what_follows_a_prompt_that_the_template_drops_is_learnt(read, tokenizer, answer, written):
    talk = [user("Tide?"), assistant(answer)]
    samples = read({"a.jsonl": lines([{"messages": talk * 2}])}, template=THINKING)
    asked, written = "[user]Tide?<|end|>\n[assistant]", written + "<|end|>"
    served = f"{asked}<think>\n{written}"
    history = f"{asked}{answer.split('</think>')[-1]}<|end|>\n"
    assert learnt(samples, tokenizer) == [served + history + served, written * 2]
    assert "drops a part of its own prompt" in samples.notes[0]


@given(st.text("a é\n\r\ufeff\x1a", max_size=30), st.sampled_from(["utf-8", "utf-16"]))
def test_a_text_is_cut_into_the_same_pieces_whatever_the_blocks(text, encoding):
    whole = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    whole = whole.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfile, "BLOCK", 4), patch.setattr(formats, "PIECE", 3)
        data = (text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding)
        blocks = list(textfile.decoded(io.BytesIO(data), "a"))
        assert "".join(blocks) == whole
        if whole.strip():
            pieces = list(formats.passages("a", blocks))
            assert pieces == list(formats.passages("a", [whole]))
            assert "".join(each.text for each in pieces) == whole.lstrip("\n").rstrip() + "\n"


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER, str(tmp_path / "cache"))
    return lambda: sorted(path for path in (tmp_path / "cache").iterdir() if path.is_dir())


def test_data_is_tokenized_again_only_if_something_has_changed(read, entries, monkeypatch):
    first = read({"a.csv": table()}).checksum()
    with monkeypatch.context() as patch:
        patch.setattr(reader, "parallel_map", None)
        assert read({}, "a.csv").checksum() == read({}, "cache/../a.csv").checksum() == first
    (entries()[0] / "tokens").write_bytes(b"cut short")
    assert (read({}, "a.csv").checksum(), len(entries())) == (first, 1)
    assert read({}, "a.csv", PLAIN.replace("]", ">")).checksum() != first
    assert read({"a.csv": table().replace("High", "Less")}).checksum() != first


def die_while_writing(path):
    cache.CacheWriter.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    SampleReader(None, 9, 8).read(path)


def test_a_writer_that_is_killed_leaves_no_entry(tmp_path, entries):
    (path := tmp_path / "a.jsonl").write_text(lines([{"input_ids": [1, 2]}]))
    (
        process := get_context("forkserver").Process(
            target=with_environment, args=[dict(os.environ), die_while_writing, path]
        )
    ).start()
    process.join()
    assert (process.exitcode, [each.suffix for each in entries()]) == (-9, [".partial"])
    assert rows(SampleReader(None, 9, 8).read(path)) == [[1, 2]]
    assert [each.suffix for each in entries()] == [""]


def with_environment(environment, function, *arguments):
    os.environ.update(environment)
    function(*arguments)


def test_a_cache_that_cannot_be_written_names_the_remedy(read, tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER, str(tmp_path / "a.csv"))
    with pytest.raises(ValueError, match="Set NTP_EXT_CACHE"):
        read({"a.csv": table()})


def test_a_long_order_stays_on_disk_and_is_numpys(read, entries, monkeypatch):
    monkeypatch.setattr(cache, "HELD_ORDER", 4)
    samples = read({"a.jsonl": lines([{"input_ids": [1, 2]}] * 50)})
    laps = np.concatenate([np.random.default_rng([7, lap]).permutation(50) for lap in (0, 1)])
    assert samples.order(7, 45, 20).tolist() == laps[45:65].tolist()
    assert (entries()[0] / "order-7-1").stat().st_size == 200


def test_processes_keep_the_order_pass_errors_on_and_end():
    results = parallel_map(int, [*map(str, range(9)), "x", "10"], 2)
    assert [next(results) for _ in range(9)] == [*range(9)]
    with pytest.raises(ValueError, match="'x'"):
        next(results)
    with pytest.raises(OSError, match="has died"):
        list(parallel_map(os._exit, [1], 2))
    assert not [child for child in active_children() if "Spawn" in child.name]


@pytest.mark.slow
def test_several_processes_give_the_tokens_of_one(read, clean, monkeypatch):
    monkeypatch.setattr(reader, "BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    shards = {f"d/{number}.jsonl": lines([row]) for number, row in enumerate(ROWS)}
    assert read(shards, "d").checksum() == clean


def test_an_id_on_the_hub_is_told_from_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    for text, expected in {
        "org/set": ("org/set", None, None, None),
        "org/set:train[:10%]": ("org/set", None, None, "train[:10%]"),
        "here/set@v1.0:en:test": ("here/set", "v1.0", "en", "test"),
        **dict.fromkeys(["here/typo", "typo/a.jsonl", "a.jsonl", "/org/set", "org/*"]),
    }.items():
        assert HubDataset.named(Path(text)) == expected


@pytest.mark.slow
def test_a_split_on_the_hub_is_read(tmp_path, monkeypatch):
    (folder := tmp_path / "set").mkdir()
    for split, texts in {"train": ["one"], "test": ["two", "three"]}.items():
        content = arrow(pq.ParquetWriter, [{"body": text} for text in texts])
        (folder / f"{split}.parquet").write_bytes(content)
    with serve() as hub:
        hub.push(folder)
        monkeypatch.setattr("command.LOCAL", {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url})
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        status, output = run("-c", READ_FROM_THE_HUB, cwd=tmp_path)
    assert status == 0 and "two<|end|>three<|end|>" in output, output
    assert 'Unknown split "dev"' in output


READ_FROM_THE_HUB = f"""
import datasets.load
from pathlib import Path
from ntp_ext.cli.training import demo
from ntp_ext.data.reader import SampleReader

# It would ask the Hub's viewer, at an address of its own.
datasets.load._dataset_viewer.get_exported_dataset_infos = lambda **_: {{}}
reader = SampleReader(demo.tokenizer(), 257, 9, columns={{"text": "body"}})
print(reader.tokenizer.decode(reader.read(Path("{NAME}:test")).tokens))
try:
    reader.read(Path("{NAME}:dev"))
except ValueError as error:
    print(error)
"""

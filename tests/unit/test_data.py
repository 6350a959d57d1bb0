import json
import os
import threading
from itertools import islice

import numpy as np
import pytest
from small_data import padded_batches
from tokenizers.processors import TemplateProcessing

from ntp_ext import textfile
from ntp_ext.cli.training import demo
from ntp_ext.data import formats as data
from ntp_ext.data.ragged import Ragged
from ntp_ext.data.reader import SampleReader
from ntp_ext.data.rows import LOSS_MASKS

TEXT = "Naïve café.\n\n  Zoë’s 第二 line\u2028goes on.\n"  # noqa: RUF001
ROWS = (
    '{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}\n'
    '{"text": "é\u2028\\r\\n", "id": 1}\n'
    '{"input_ids": [0, 8, 9], "attention_mask": [0, 1, 1]}\n'
)
SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last newline": lambda text: text[:-1].encode(),
    "blank lines around": lambda text: f"\n\n{text}\n \n".encode(),
    "joined files": lambda text: text.replace("\n", "\n\ufeff", 1).encode(),
}


@pytest.fixture(scope="module")
def tokenizer():
    return demo.tokenizer()


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(content, name="data.jsonl", length=8, vocabulary=257, tokenizer=tokenizer):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return SampleReader(tokenizer, vocabulary, length).read(path)

    return read


def rows(samples, field="tokens"):
    return [row.tolist() for row in np.split(getattr(samples, field), samples.starts[1:])[:-1]]


def test_text_is_one_stream_cut_to_length(read, tokenizer):
    samples = read(TEXT, "a.txt", length=9)
    assert tokenizer.decode(samples.tokens) == TEXT
    assert list(map(len, rows(samples))) == [9] * 5 + [4]
    assert rows(samples, "labels") == rows(samples)


def test_a_long_text_loses_nothing_between_pieces(read, tokenizer, monkeypatch):
    monkeypatch.setattr(data, "PIECE", 7)
    assert tokenizer.decode(read(TEXT * 3, "a.txt").tokens) == TEXT * 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON", "rows.txt"])
def test_each_row_is_a_sample(read, tokenizer, name):
    samples, text = read(ROWS, name), [*tokenizer("é\u2028\r\n")["input_ids"], 256]
    assert rows(samples) == [[5, 6, 7], text, [8, 9]]
    assert rows(samples, "labels") == [[-100, 6, 7], text, [8, 9]]


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize(
    ("content", "name"), [(TEXT, "a.txt"), (ROWS, "a.jsonl")], ids=["text", "rows"]
)
def test_files_as_people_save_them_read_like_clean_ones(read, saved, content, name):
    assert rows(read(SAVED_AS[saved](content), name)) == rows(read(content, name))


def test_long_rows_are_cut_and_counted(read):
    samples = read(ROWS, length=2)
    assert (samples.cut, rows(samples)[0]) == (2, [5, 6])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input_ids": [1, 257]}', "token 257 is outside the vocabulary of 257"),
        ('{"input_ids": [1, 1, 1, 1, 1, 1, 1, 1, 1, -100]}', "token -100 is outside"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "token -1 is outside"),
        ('{"input_ids": [1, 99999999999999999999]}', "token 99999999999999999999 is outside"),
        ('{"input_ids": [1, 2], "labels": [1]}', '1 "labels" for 2 "input_ids"'),
        ('{"input_ids": [1, 2.5]}', '"input_ids" must be a list of integers'),
        ('{"input_ids": [1, true]}', '"input_ids" must be a list of integers'),
        ('{"input_ids": "1 2"}', '"input_ids" must be a list of integers'),
        ('{"input_ids": [1, 2], "loss_mask": [1, 0.5]}', '"loss_mask" must be a list of 0 and 1'),
        ('{"input_ids": [1, 2], "completion_mask": [1]}', '1 "completion_mask" for 2'),
        ('{"input_ids": []}', "the sample has no tokens"),
        ('{"text": null}', 'expected "input_ids" or a string "text"'),
        ('{"prompt": "a"}', r"expected .* found \['prompt'\]"),
        ('{"text": "\\ud800"}', "the text has half of a surrogate pair"),
        ('{"input_ids": [1, 2', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[1, 2]", "expected one JSON object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b"\x00\x01", "a NUL character"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_is_refused_by_file_line_and_cause(read, line, cause):
    line = line if isinstance(line, bytes) else line.encode()
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 3: {cause}"):
        read(b'{"input_ids": [1, 2]}\r\n\r\n' + line)


def test_a_token_of_text_outside_the_vocabulary_names_its_line(read):
    with pytest.raises(ValueError, match=r"a\.txt, line 3: token 256 is outside"):
        read("one\ntwo\nthree<|end|>\nfour\n", "a.txt", vocabulary=256)


@pytest.mark.parametrize(
    ("content", "name", "options", "cause"),
    [
        (" \n", "a.txt", {}, "has no text"),
        ("\n", "a.jsonl", {}, "has no rows"),
        ('{"input_ids": [1, 2], "labels": [1, -100]}', "a.jsonl", {}, "no token to predict"),
        ("words", "a.txt", {"tokenizer": None}, "the model has no tokenizer"),
    ],
)
def test_files_with_nothing_to_learn_are_refused(read, content, name, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, name, **options)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(100 * textfile.MAX_BYTES)
    with pytest.raises(ValueError, match="over the limit of 1 GiB"):
        textfile.read_text(tmp_path / "huge")


def test_batches_pad_wrap_and_shuffle_by_seed(read):
    samples = read("".join(json.dumps({"input_ids": [i] * (2 + i % 2)}) + "\n" for i in range(9)))

    def order(seed):
        return [
            i
            for b in islice(padded_batches(samples, 6, seed), 3)
            for i in b["input_ids"][:, 0].tolist()
        ]

    assert order(None) == [*range(9), *range(9)]
    assert order(1) == order(1) != order(2)
    assert order(1)[:9] != order(1)[9:]
    assert sorted(order(1)[:9]) == sorted(order(1)[9:]) == [*range(9)]
    assert next(padded_batches(samples, 2, None))["labels"].tolist() == [[0, 0, -100], [1, 1, 1]]


def test_a_run_recorded_by_an_earlier_release_finds_the_same_data(read):
    samples = read("".join(json.dumps({"input_ids": [i] * (2 + i % 2)}) + "\n" for i in range(9)))
    resumed = islice(padded_batches(samples, 4, 7, start=2), 2)
    assert [batch["input_ids"][:, 0].tolist() for batch in resumed] == [[5, 6, 0, 1], [3, 7, 2, 8]]
    assert samples.checksum() == [394535596, 394535596, 1304387327]


def test_in_order_gives_each_sample_once(read):
    samples = read(ROWS)
    batches = [batch["labels"].tolist() for batch in map(Ragged.padded, samples.in_order(2))]
    assert list(map(len, batches)) == [2, 1]
    assert (batches[0][0][:4], batches[1][0][:3]) == ([-100, 6, 7, -100], [8, 9, -100])
    assert samples.token_count == 13


def test_a_pipe_is_read_whole(tmp_path, read, tokenizer):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[TEXT.encode()], daemon=True).start()
    assert rows(SampleReader(tokenizer, 257, 8).read(pipe)) == rows(read(TEXT, "a.txt"))


def wrapping(template):
    """A tokenizer that adds its own tokens to every text."""
    tokenizer = demo.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    specials = [("<s>", 257), ("<|end|>", 256)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, None, specials)
    return tokenizer


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A <|end|>"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", "<s>a<|end|>"),
        ("<s>a", "<s>a<|end|>"),
        ("<s>a<|end|>", "<s>a<|end|>"),
        ("\n<s>a<|end|>\n", "\n<s>a<|end|>\n"),
        ("a<s>", "<s>a<s><|end|>"),
    ],
)
def test_text_gets_only_the_special_tokens_that_it_lacks(read, template, text, expected):
    tokenizer = wrapping(template)
    samples = read(json.dumps({"text": text}), vocabulary=258, tokenizer=tokenizer)
    assert tokenizer.decode(samples.tokens) == expected


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_long_text_has_its_special_tokens_once_and_at_its_ends(read, monkeypatch, start):
    monkeypatch.setattr(data, "PIECE", 7)
    tokenizer = wrapping("<s> $A <|end|>")
    samples = read(start + TEXT * 3, "a.txt", vocabulary=258, tokenizer=tokenizer)
    assert tokenizer.decode(samples.tokens) == f"<s>{TEXT * 3}<|end|>"


def test_a_token_that_the_model_lacks_names_the_remedy(read):
    with pytest.raises(ValueError, match=r"token 257 .*'<s>'.* resize_token_embeddings\(258\)"):
        read('{"text": "a"}', tokenizer=wrapping("<s> $A"))


@pytest.mark.parametrize("key", LOSS_MASKS)
@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [False, False, True, True], [0.0, 0.0, 1.0, 1.0]])
def test_a_loss_mask_chooses_the_labels(read, key, mask):
    samples = read(json.dumps({"input_ids": [5, 6, 7, 8], key: mask}))
    assert (rows(samples, "labels"), samples.target_count) == ([[-100, -100, 7, 8]], 2)


def test_all_of_a_rows_masks_hold_together(read):
    row = {"input_ids": [4, 5, 6, 7, 8], "labels": [4, 5, 6, 7, -100]}
    row |= {"attention_mask": [0, 1, 1, 1, 1], "completion_mask": [1, 1, 0, 1, 1]}
    assert rows(read(json.dumps(row)), "labels") == [[5, -100, 7, -100]]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('\ufeff"id";"Text"\r\n1;a\r\n2;b\r\n', "a.txt"),
        ('[{"text": "a"}, {"text": "b"}]', "a.txt"),
        ('{\n  "text": "a"\n}\n{\n  "text": "b"\n}\n', "rows"),
    ],
)
def test_a_table_is_not_learnt_as_text(read, tokenizer, content, name):
    assert tokenizer.decode(read(content, name).tokens) == "a<|end|>b<|end|>"


@pytest.mark.parametrize("text", ["Well, text, you say?\n", "[1] A note\n", "{a, b}\n", "Text\n"])
def test_prose_is_not_taken_for_a_table(read, tokenizer, text):
    assert tokenizer.decode(read(text, "a.txt", length=99).tokens) == text


def test_several_files_of_any_kind_are_shuffled_as_one(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 1]}\n{"input_ids": [2, 2, 2]}')
    np.save(tmp_path / "b.npy", np.array([[3, 3], [4, 4]]))
    samples = SampleReader(None, 9, 8).read_all([tmp_path / "a.jsonl", tmp_path / "b.npy"])
    assert (len(samples), samples.token_count, samples.target_count) == (4, 9, 5)
    assert next(padded_batches(samples, 4, None))["input_ids"][:, 0].tolist() == [1, 2, 3, 4]
    orders = {
        tuple(b["input_ids"][:, 0].tolist()) for b in islice(padded_batches(samples, 4, 0), 9)
    }
    assert {tuple(sorted(order)) for order in orders} == {(1, 2, 3, 4)}
    assert {order[0] for order in orders} == {1, 2, 3, 4}


def test_the_first_rules_give_the_tokens_that_they_always_gave(tmp_path):
    tokenizer = wrapping("<s> $A <|end|>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "train": 0}]
    lines = [{"text": "<s>a<|end|>\n"}, {"text": "", "messages": chat}, {"messages": chat}]
    lines += [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    samples = SampleReader(tokenizer, 258, 8, rules=1).read_all([tmp_path / "unread", path])
    assert samples.checksum() == [1478713390, 1338765187, 212653908]

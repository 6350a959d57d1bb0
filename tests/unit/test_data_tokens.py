import gzip
import pickle
import struct
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from small_data import padded_batches

from ntp_ext.cli.training import demo
from ntp_ext.data.ragged import Ragged
from ntp_ext.data.reader import SampleReader
from ntp_ext.data.shuffle import permuted

TOKENS = np.arange(300, 323)
CUT_TO_FIVE = [TOKENS[start : start + 5].tolist() for start in range(0, 23, 5)]


def read(path, token_dtype=None, length=5, vocabulary=1000):
    return SampleReader(None, vocabulary, length, token_dtype).read(path)


def rows(samples):
    found = []
    for batch in map(Ragged.padded, samples.in_order(2)):
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            assert ids[labels != -100].tolist() == labels[labels != -100].tolist()
            found.append(ids[labels != -100].tolist())
    return found


def firsts(batches, count):
    return [
        token for batch in islice(batches, count) for token in batch["input_ids"][:, 0].tolist()
    ]


def numpy_file(folder, array=TOKENS):
    np.save(folder / "a.npy", array)
    return folder / "a.npy"


def raw_file(folder, dtype="<u2", header=b"", name="a.bin"):
    (folder / name).write_bytes(header + TOKENS.astype(dtype).tobytes())
    return folder / name


def llmc_file(folder, magic=20240520, version=1, dtype="<u2"):
    return raw_file(folder, dtype, struct.pack("<3i", magic, version, 23).ljust(1024, b"\0"))


def megatron_pair(folder, code=8, dtype="<u2"):
    width = np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    tables = struct.pack("<3i3q4q", 7, 12, 4, 0, 7 * width, 19 * width, 0, 1, 2, 3)
    (folder / "a.idx").write_bytes(header + tables)
    return raw_file(folder, dtype)


STATING_THEIR_TYPE = {
    "npy": numpy_file,
    "big-endian npy": lambda folder: numpy_file(folder, TOKENS.astype(">u2")),
    "llm.c GPT-2": llmc_file,
    "llm.c Llama 3": lambda folder: llmc_file(folder, 20240801, 7, "<u4"),
    "Megatron": megatron_pair,
    "Megatron int32 by index": lambda folder: megatron_pair(folder, 4, "<i4").with_suffix(".idx"),
    "Megatron by prefix": lambda folder: megatron_pair(folder).with_suffix(""),
}


@pytest.mark.parametrize("token_dtype", [None, "int64"])
@pytest.mark.parametrize("kind", STATING_THEIR_TYPE)
def test_a_file_that_states_its_type_is_one_stream(tmp_path, kind, token_dtype):
    samples = read(STATING_THEIR_TYPE[kind](tmp_path), token_dtype)
    assert rows(samples) == CUT_TO_FIVE
    assert (len(samples), samples.token_count, samples.cut) == (5, 23, 0)
    assert samples.checksum() == [2786743805, 23, 5]


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.tokens"])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
def test_a_file_without_a_header_has_the_type_given(tmp_path, dtype, name):
    assert rows(read(raw_file(tmp_path, dtype, name=name), dtype)) == CUT_TO_FIVE


@pytest.mark.parametrize(
    ("written", "given", "cause"),
    [
        ("uint16", None, "has no header .* Pass --token-dtype"),
        ("uint32", "uint16", "its tokens are wider"),
        ("int64", "uint16", "its tokens are wider"),
        ("int64", "int32", "its tokens are wider"),
        ("uint16", "uint32", "46 bytes, which is no whole number of uint32"),
        ("uint16", "float32", "not one of uint16"),
    ],
)
def test_a_missing_or_wrong_type_is_refused(tmp_path, written, given, cause):
    with pytest.raises(ValueError, match=cause):
        read(raw_file(tmp_path, written), given)


@pytest.mark.parametrize(("name", "token_dtype"), [("a.bin", None), ("a.txt", "uint16")])
def test_text_stays_text(tmp_path, name, token_dtype):
    (tmp_path / name).write_text("Naïve\tcafé.\n", "utf-16")
    reader = SampleReader(demo.tokenizer(), 257, 5, token_dtype)
    assert rows(reader.read(tmp_path / name)) == rows(reader.from_text("Naïve\tcafé.", "text"))


def test_a_single_token_left_over_joins_no_sample(tmp_path):
    samples = read(numpy_file(tmp_path), length=11)
    assert (list(map(len, rows(samples))), samples.token_count) == ([11, 11], 22)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("length", "cut"), [(4, 3), (7, 0), (100, 0)])
def test_rows_are_samples_and_long_ones_are_cut(tmp_path, order, length, cut):
    table = TOKENS[:21].reshape(3, 7).copy(order)
    samples = read(numpy_file(tmp_path, table), length=length)
    assert rows(samples) == table[:, :length].tolist()
    assert (samples.cut, samples.token_count) == (cut, table[:, :length].size)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones(4), "holds float64"),
        (np.ones((2, 2, 2), int), r"of shape \(2, 2, 2\)"),
        (np.array([[1], [2, 3]], object), "not a whole NumPy array of integers"),
        (np.ones(1, int), "too few tokens"),
        (np.ones((4, 1), int), "too few tokens"),
        (np.ones((0, 4), int), "too few tokens"),
        (np.array([[1, 2], [3, -100]]), r"index \[1, 1\] of int64: token -100 is outside"),
        (np.array([1, 2**32 + 1]), r"index \[1\] of int64: token 4294967297 is outside"),
    ],
)
def test_an_array_that_is_not_tokens_is_refused(tmp_path, array, cause):
    with pytest.raises(ValueError, match=rf"a\.npy.*{cause}"):
        read(numpy_file(tmp_path, array))


@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data * 2])
@pytest.mark.parametrize("write", [numpy_file, llmc_file, megatron_pair])
def test_a_file_cut_short_or_joined_to_another_is_refused(tmp_path, write, damage):
    path = write(tmp_path)
    samples = read(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"cut short or added to|not a whole NumPy array"):
        read(path)
    with pytest.raises(ValueError, match="cut short or added to"):
        rows(samples)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:50], "empty or cut short"),
        (lambda data: data[:20], "not an index in Megatron's mmap format"),
        (lambda data: b"TNTIDX" + data[6:], "not an index in Megatron's mmap format"),
        (lambda data: data[:17] + b"\7" + data[18:], "type code 7"),
    ],
)
def test_a_damaged_megatron_index_is_refused(tmp_path, damage, cause):
    path, index = megatron_pair(tmp_path), tmp_path / "a.idx"
    index.write_bytes(damage(index.read_bytes()))
    with pytest.raises(ValueError, match=rf"a\.idx.*{cause}"):
        read(path)


def test_a_megatron_index_alone_is_refused(tmp_path):
    megatron_pair(tmp_path).unlink()
    with pytest.raises(ValueError, match=r"cannot read .*a\.bin: No such file"):
        read(tmp_path / "a.idx")


def test_archives_are_not_taken_for_tokens(tmp_path):
    torch.save(torch.from_numpy(TOKENS), tmp_path / "a.bin")
    (tmp_path / "b.bin").write_bytes(gzip.compress(TOKENS.tobytes()))
    for name in "a.bin", "b.bin":
        with pytest.raises(ValueError, match="is compressed, or an archive"):
            read(tmp_path / name, "uint16", vocabulary=1 << 17)


def test_shuffling_is_seeded_and_resumes_at_any_batch(tmp_path):
    samples = read(numpy_file(tmp_path, np.arange(100)), length=2)
    order = firsts(padded_batches(samples, 20, 1), 5)
    assert sorted(order[:50]) == sorted(order[50:]) == firsts(padded_batches(samples, 50, None), 1)
    assert order[:50] != order[50:]
    assert order != firsts(padded_batches(samples, 20, 2), 5)
    assert order == firsts(padded_batches(samples, 4, 1), 25)
    for start in range(5):
        assert firsts(padded_batches(samples, 20, 1, start), 5 - start) == order[20 * start :]
    assert order[:6] == [66, 52, 32, 28, 8, 68]  # runs that resume rely on it


@pytest.mark.parametrize("size", [1, 2, 3, 4, 15, 16, 17, 1000])
def test_every_size_is_permuted(size):
    assert sorted(permuted(place, size, "key") for place in range(size)) == list(range(size))


def test_neighbours_in_the_order_are_unrelated():
    order = np.array([permuted(place, 5000, "key") for place in range(5000)])
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_a_terabyte_is_neither_scanned_nor_held(tmp_path):
    with (path := tmp_path / "sparse.bin").open("wb") as file:
        file.truncate(1 << 40)
        file.seek(2 * 10**9)
        file.write(struct.pack("<2H", 7, 1000))
    tracemalloc.start()
    try:
        pickled = pickle.dumps(read(path, "uint16", length=1000))
        samples = pickle.loads(pickled)
        batch = next(padded_batches(samples, 4, 1, start=10**8))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(pickled) < 1000 and peak < 1 << 20
    assert (samples.token_count, batch["input_ids"].shape) == (1 << 39, (4, 1000))
    with pytest.raises(ValueError, match=r"sparse\.bin, index \[1000000001\] .* token 1000 is out"):
        next(padded_batches(samples, 1, None, start=10**6))


@pytest.mark.parametrize("place", [0, -1])
def test_the_checksum_sees_both_ends_of_a_large_file(tmp_path, place):
    tokens = np.ones(10**6, np.uint16)
    before = read(numpy_file(tmp_path, tokens)).checksum()
    tokens[place] = 2
    assert read(numpy_file(tmp_path, tokens)).checksum() != before

import json
from itertools import groupby

import numpy as np
import pytest

from ntp_ext.cli.training import demo
from ntp_ext.data.reader import SampleReader

PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|end|>\n{% endfor %}" + PROMPT
# As Qwen3's does, this keeps the reasoning of the last turn alone.
FORGETFUL = PLAIN.replace(
    "m.content | trim", "m.content if loop.last else m.content.split('</think>')[-1]"
)
# As DeepSeek-R1's does, this prompts for reasoning, and shows none.
THINKING = FORGETFUL.replace("loop.last", "false").replace("[assistant]", "[assistant]<think>\n")
WITH_TOOLS = "{% for tool in tools or [] %}({{ tool.name }}){% endfor %}" + PLAIN.replace(
    "<|end|>",
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>",
)
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


TALK = [user("Zoë?"), assistant(" 第二 "), user("a"), assistant("a")]


@pytest.fixture
def tokenizer():
    return demo.tokenizer()


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(*rows, template=PLAIN, length=200):
        tokenizer.chat_template = template
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return SampleReader(tokenizer, 257, length).read(path)

    return read


@pytest.fixture
def shown(tokenizer):
    """Each sample's text, with what is learnt between « and »."""

    def marked(pairs):
        for learnt, run in groupby(pairs, lambda pair: pair[0] == pair[1]):
            text = tokenizer.decode([token for token, _ in run])
            yield f"«{text}»" if learnt else text

    def shown(samples):
        assert ((samples.labels == samples.tokens) | (samples.labels == -100)).all()
        pairs = np.stack([samples.tokens, samples.labels], axis=1)
        return ["".join(marked(row.tolist())) for row in np.split(pairs, samples.starts[1:-1])]

    return shown


@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        PLAIN.replace(
            "{{ m.content | trim }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}"
        ),
        PLAIN.replace(PROMPT, "{% if messages[-1].role == 'user' %}[assistant]{% endif %}"),
        {"default": PLAIN},
    ],
    ids=["plain", "marked", "always prompting", "named"],
)
def test_only_answers_and_their_end_tokens_are_learnt(read, shown, template):
    assert shown(read([*TALK, user("unanswered")], template=template)) == [
        "[user]Zoë?<|end|>\n[assistant]«第二<|end|>»\n[user]a<|end|>\n[assistant]«a<|end|>»"
    ]


def test_a_template_without_an_end_token_teaches_its_separator(read, shown):
    samples = read([user("q"), assistant("a<|end|>b")], template=PLAIN.replace("<|end|>", ""))
    assert shown(samples) == ["[user]q\n[assistant]«a<|end|>b\n»"]


def test_a_rewritten_turn_is_learnt_in_a_sample_of_its_own(read, shown):
    talk = [
        user("1"),
        assistant("r</think>A"),
        user("2"),
        assistant("B"),
        user("3"),
        assistant("C"),
    ]
    assert shown(read(talk, template=FORGETFUL)) == [
        "[user]1<|end|>\n[assistant]«r</think>A<|end|>»",
        "[user]1<|end|>\n[assistant]A<|end|>\n[user]2<|end|>\n[assistant]«B<|end|>»\n"
        "[user]3<|end|>\n[assistant]«C<|end|>»",
    ]


def test_an_answer_of_weight_zero_is_context(read, shown):
    assert shown(read([assistant("hi", weight=0), user("q"), assistant("a", weight=1)])) == [
        "[assistant]hi<|end|>\n[user]q<|end|>\n[assistant]«a<|end|>»"
    ]


def test_tool_calls_are_learnt_and_their_results_are_not(read, shown):
    result = {"role": "tool", "content": "2"}
    talk = [user("q"), assistant(None, tool_calls=[CALL]), result, assistant("a")]
    assert shown(read({"messages": talk, "tools": '[{"name": "add"}]'}, template=WITH_TOOLS)) == [
        '(add)[user]q<|end|>\n[assistant]«{"name": "add", "arguments": {"a": 1}}<|end|>»\n'
        "[tool]2<|end|>\n[assistant]«a<|end|>»"
    ]


def test_parts_strings_of_json_and_empty_columns_read_like_plain_messages(read):
    parts = [{"type": "text", "text": "Zo"}, {"type": "text", "text": "ë?"}]
    talk = [user(parts, tool_calls=None), assistant("第二", tool_calls=[], thinking=""), *TALK[2:]]
    row = {"messages": json.dumps(talk), "tools": "", "text": None}
    assert read(row).checksum() == read(TALK).checksum()


def test_text_counts_before_messages(read, shown):
    assert shown(read({"messages": TALK, "text": "t"})) == ["«t<|end|>»"]


def test_a_template_gets_the_rows_variables_and_a_date_that_never_changes(read, shown):
    row = {"messages": TALK[2:], "chat_template_kwargs": {"mood": "calm"}}
    (text,) = shown(read(row, template="{{ mood }} {{ strftime_now('%Y-%m-%d') }}" + PLAIN))
    assert text.startswith("calm 2024-07-26[user]")


def test_long_conversations_are_cut_or_left_out_and_counted(read, shown):
    talks = [user("q"), assistant("answer")], [user("q" * 30), assistant("a")], TALK[2:]
    samples = read(*talks, length=23)
    assert samples.cut == 2
    assert shown(samples) == [
        "[user]q<|end|>\n[assistant]«ans»",
        "[user]a<|end|>\n[assistant]«a<|end|>»",
    ]
    with pytest.raises(ValueError, match="no token to predict in a row's first 23"):
        read(talks[1], length=23)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([user("q"), assistant("a", train="no")], 'message 2: "train" must be true, false'),
        ([user("q"), assistant("a", train_detail=[1])], 'message 2: "train_detail" must be a list'),
        ([assistant("a")], "message 1 answers nothing"),
        ([*TALK, {"role": "gpt", "content": "a"}], "message 5: the role 'gpt' is not one of"),
        ([{"from": "human", "value": "q"}], 'message 1: expected an object with a "role"'),
        ([user("q"), assistant(None)], 'message 2: no "content"'),
        ([user([{"type": "image"}]), assistant("a")], 'message 1: "content" must be a string'),
        ([user("q"), assistant("a", weight=0.5)], 'message 2: "weight" must be 0 or 1'),
        ([user("q"), assistant("", tool_calls=[{}])], 'message 2: a tool call has no "name"'),
        ([user("q"), assistant("", tool_calls=[1])], 'message 2: "tool_calls" must be a list'),
        ([user("\ud800"), assistant("a")], "the text has half of a surrogate pair"),
        (TALK * 251, "1,004 messages are over the limit of 1,000"),
        ({"messages": "hello"}, '"messages" is a string that does not hold JSON'),
        ({"messages": user("q")}, '"messages" must be a list'),
        ({"messages": TALK, "chat_template_kwargs": [1]}, '"chat_template_kwargs" must be an'),
        ({"messages": TALK, "tools": [{"name": "add"}]}, 'the chat template leaves out "tools"'),
        ([user("q"), assistant("a", tool_calls=[CALL])], ".* out the tool calls of message 2"),
        ([user("q"), assistant("a", reasoning="r")], ".* out the reasoning of message 2"),
    ],
)
def test_a_bad_conversation_is_refused_by_file_line_and_cause(read, row, cause):
    with pytest.raises(ValueError, match=rf"chat\.jsonl, line 2: {cause}"):
        read(TALK, row)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, '"messages" need a tokenizer with a chat template'),
        ("{{ raise_exception('no system role') }}", "first 2 messages: no system role"),
        (THINKING.replace("[-1]", "[-1] | length"), "cannot tell where message 3 begins"),
        (PLAIN.replace("in messages", "in messages[1:]"), "leaves out the content of message 1"),
        (FORGETFUL.replace("loop.last", "false"), "leaves out the reasoning of message 3"),
    ],
)
def test_a_template_that_would_mislabel_or_lose_text_is_refused(read, template, cause):
    talk = [{"role": "system", "content": "Be brief."}, user("q"), assistant("r</think>a")]
    with pytest.raises(ValueError, match=rf"chat\.jsonl, line 1: .*{cause}"):
        read(talk, template=template)


TIDE = [user("Tide?"), assistant("High.")]
ASKED = "[user]Tide?<|end|>\n[assistant]"


@pytest.mark.parametrize("empty", ["", " \n", None, [], float("nan")])
@pytest.mark.parametrize("column", ["text", "input_ids", "tools", "prompt"])
def test_an_empty_column_hides_nothing(read, column, empty):
    samples = read({column: empty, "messages": TIDE})
    assert (samples.target_count, samples.notes) == (6, ())


def test_what_is_ignored_is_named_once(read):
    rows = [{"text": "t", "messages": TIDE, "id": number} for number in range(3)]
    rows += [{"messages": [user("q", name="Zoë", mood=1), assistant("a", masked=True)], "w": 0}]
    notes = read(*rows, template="{{ messages[0].name }}" + PLAIN).notes
    assert [note.partition("chat.jsonl: ")[2] for note in notes] == [
        '"text" is used, and "messages", "id" ignored',
        '"messages" is used, and "w" ignored',
        'in messages, "masked", "mood" ignored',
    ]


@pytest.mark.parametrize("key", ["weight", "train", "training"])
def test_an_answer_that_is_switched_off_is_context(read, shown, key):
    off = [user("q"), assistant("a", **{key: False})]
    samples = read([*off, user("Tide?"), assistant("High.", **{key: True})], off)
    assert shown(samples) == [f"[user]q<|end|>\n[assistant]a<|end|>\n{ASKED}«High.<|end|>»"]
    assert "left out 1 of the rows" in samples.notes[0]


def test_a_prompt_is_learnt_if_it_says_so_and_not_for_its_weight(read, shown):
    talks = ([user(" Tide?", **how), TIDE[1]] for how in ({"train": True}, {"weight": 1}))
    assert shown(read(*talks)) == [
        "[user]«Tide?»<|end|>\n[assistant]«High.<|end|>»",
        f"{ASKED}«High.<|end|>»",
    ]


@pytest.mark.parametrize(
    "answer",
    [
        assistant(
            " Hm. High.",
            train_detail=[
                {"begin_offset": 0, "end_offset": 4, "train": False},
                {"begin_offset": 5, "end_offset": 9, "train": True},
            ],
        ),
        assistant([{"type": "text", "text": "Hm. ", "train": False}, {"text": "High."}]),
        assistant([{"text": "Hm. ", "weight": 0}, {"text": "High.", "weight": 1}]),
    ],
)
def test_a_part_of_an_answer_is_learnt(read, shown, answer):
    assert shown(read([TIDE[0], answer])) == [f"{ASKED}Hm. «High.<|end|>»"]
    with pytest.raises(ValueError, match="cannot tell which part of message 2"):
        read([TIDE[0], answer], template=PLAIN.replace("trim", "upper"))


def test_an_answer_that_has_its_end_token_gets_no_second(read, shown):
    assert shown(read([TIDE[0], assistant("High.<|end|>\n")])) == [f"{ASKED}«High.<|end|>»"]


def test_the_token_that_ends_a_turn_is_found(read, tokenizer):
    assert read(TALK).turn_ends == {256}
    tokenizer.eos_token = "a"  # so that the line end after the template's own is learnt too
    assert read(TIDE).turn_ends == {256}
    assert not read(
        [user("q"), assistant("b<|end|>")], template=PLAIN.replace("<|end|>", "")
    ).turn_ends

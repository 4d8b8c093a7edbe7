"""Training, `convert`, `sample` and `rank` find the same prompt in a file."""

import json

import pytest

from prefpad import PrefPadError
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.source import read_candidates
from tests.data.samples import CHAT, ROW, assistant, converted, draw, read, system, user, write

REPLIES = {"chosen": "Nine.", "rejected": "Ten."}
HOURS, ASKED = "The shop opens at nine.", "When does it open?"
BOTH = f"{HOURS}\n\n{ASKED}"
EARLIER = [user("Hi"), assistant("Hello")]


def candidates(source, *, replies=False, **options):
    return list(read_candidates(open_source(source, **options), RowCounts(), replies=replies))


def prompts(source, **options):
    return [example.prompt for example in candidates(source, **options)]


def whole(reply):
    return [user(ASKED), assistant(reply)]


PROMPTS = {
    "context": ({"context": HOURS, "question": ASKED, **REPLIES}, [user(BOTH)]),
    "passages": ({"passages": [{"text": HOURS}], "prompt": ASKED, **REPLIES}, BOTH),
    "context beside whole chats": (
        {"context": HOURS, **{k: whole(v) for k, v in REPLIES.items()}, "prompt": ASKED},
        [user(BOTH)],
    ),
    "context in the prompt": ({"context": HOURS, "prompt": BOTH, **REPLIES}, BOTH),
    "context that is a tag": ({"context": "retail", "prompt": ASKED, **REPLIES}, ASKED),
    "context that is an address": ({"article": "https://example.invalid/shop", "prompt": ASKED, **REPLIES}, ASKED),
    "context that is a file": ({"document": "Annual report.pdf", "prompt": ASKED, **REPLIES}, ASKED),
    "passage in parts": (
        {"context": {"sentences": [["It is a shop.", HOURS]]}, "prompt": ASKED, **REPLIES},
        f"It is a shop.\n\n{BOTH}",
    ),
    "titled passage": (
        {"ctxs": [{"title": "The shop", "text": HOURS}], "prompt": ASKED, **REPLIES},
        f"The shop\n\n{BOTH}",
    ),
    "context beside a user's query": ({"context": HOURS, "user_query": ASKED, **REPLIES}, BOTH),
    "context beside a rendered prompt": (
        {"context": HOURS, "prompt": "[INST] Q [/INST]", **REPLIES},
        "[INST] Q [/INST]",
    ),
    "article alone": ({"article": HOURS, **REPLIES}, HOURS),
    "message after a history": ({"history": EARLIER, "user_message": ASKED, **REPLIES}, [*EARLIER, user(ASKED)]),
    "input that is a number": ({"instruction": "Square it.", "input": 3, **REPLIES}, [user("Square it.\n\n3")]),
    "input with no letters": ({"prompt": "Explain.", "input": "🙂", **REPLIES}, "Explain.\n\n🙂"),
    "reworded question": ({"prompt": ASKED, "question": "What are the hours?", **REPLIES}, ASKED),
    "earlier turns": ({"chat_history": EARLIER, "prompt": ASKED, **REPLIES}, [*EARLIER, user(ASKED)]),
    "input": ({"prompt": HOURS, "input": ASKED, **REPLIES}, BOTH),
    "input inside a word": ({"prompt": "Spell this.", "input": "is", **REPLIES}, "Spell this.\n\nis"),
    "instruction": ({"instruction": HOURS, "question": ASKED, **REPLIES}, [user(BOTH)]),
    "question in the prompt": ({"prompt": f"Q: {ASKED}\nA:", "question": ASKED, **REPLIES}, f"Q: {ASKED}\nA:"),
    "nested input": ({"instruction": HOURS, "instances": [{"input": ASKED}], **REPLIES}, [user(BOTH)]),
    "system in the sides": (
        {k: {"system": "S", "messages": whole(v)} for k, v in REPLIES.items()},
        [system("S"), user(ASKED)],
    ),
    "text": ({"text": ASKED, "replies": [{"text": "Nine.", "rank": 0}, {"text": "Ten.", "rank": 1}]}, ASKED),
    "repeated prompt": ({"prompt": ASKED, **{k: ASKED + v for k, v in REPLIES.items()}}, ASKED),
    "repeated question": ({"question": ASKED, **{k: f"{ASKED} {v}" for k, v in REPLIES.items()}}, [user(ASKED)]),
    "question after a chat": ({"messages": EARLIER, "question": ASKED, **REPLIES}, [*EARLIER, user(ASKED)]),
    "answered prompt": ({"prompt": whole("Nine."), **REPLIES}, [user(ASKED)]),
    "list of outputs": ({"instruction": ASKED, "output": ["Nine.", "Ten."]}, [user(ASKED)]),
    "whole chats in a list": ({"id": 7, "responses": [whole("Nine."), whole("Ten.")], "scores": [1, 0]}, [user(ASKED)]),
    "side by side": (
        {"prompt": ASKED, "answer_a": whole("Nine."), "answer_b": whole("Ten."), "winner": "a"},
        [user(ASKED)],
    ),
    "samples beside an old pair": (
        {
            **ROW,
            "answer_a": "x",
            "answer_b": "y",
            "prompt": ASKED,
            "replies": ["Nine.", "Ten."],
            "finish_reasons": ["stop"] * 2,
            "scores": [1, 0],
        },
        ASKED,
    ),
}


@pytest.mark.parametrize(("row", "prompt"), PROMPTS.values(), ids=PROMPTS)
def test_every_command_reads_the_whole_prompt_once(row, prompt):
    replies = [text if isinstance(prompt, str) else [assistant(text)] for text in REPLIES.values()]
    pair = {"prompt": prompt, "chosen": replies[0], "rejected": replies[1]}
    write("a.jsonl", [row])
    converted("a.jsonl", "--keep-columns", "all", "-o", "b.jsonl")
    assert read("a.jsonl") == read("b.jsonl") == [pair]
    assert prompts("a.jsonl") == [prompt]
    assert [(found.prompt, list(found.replies)) for found in candidates("a.jsonl", replies=True)] == [(prompt, replies)]


def test_rank_takes_the_neighbouring_rows_of_a_prompt_together():
    write("a.jsonl", [{"prompt": "Q", "response": text, "score": score} for score, text in enumerate("xyz")])
    assert [found.replies for found in candidates("a.jsonl", replies=True)] == [("x", "y", "z")]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("Good morning", "Good morning to you!", "Good morning."),
        ("how to cook an egg", "how to cook an eggplant: roast it", "how to cook an egg: boil it"),
        ("She goes to school.", "She goes to school.", "She goes to school. That is right."),
    ],
)
def test_replies_may_open_with_the_prompts_words_and_be_no_copy_of_it(prompt, chosen, rejected):
    row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    assert read(write("a.jsonl", [row])) == [row]


def test_an_answer_keeps_the_topic_that_it_opens_with():
    row = {"question": "The French Revolution", **{k: f"The French Revolution {v}" for k, v in REPLIES.items()}}
    assert read(write("a.jsonl", [row]))[0]["chosen"] == [assistant(row["chosen"])]


@pytest.mark.parametrize("form", ["\n\nHuman: {}\n\nAssistant:", "[INST] {} [/INST]"])
def test_a_prompt_inside_rendered_replies_is_read_once(form):
    row = {"prompt": ASKED, **{side: f"{form.format(ASKED)} {text}" for side, text in REPLIES.items()}}
    assert read(write("a.jsonl", [row])) == [{"prompt": form.format(ASKED), "chosen": " Nine.", "rejected": " Ten."}]


@pytest.mark.parametrize("reader", [read, prompts, lambda source: candidates(source, replies=True)])
@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({**CHAT, "image_url": "https://example.invalid/a.png"}, "names the remote image"),
        ({**CHAT, "video": "a.mp4"}, '"video" holds video'),
        ({**CHAT, "photo": "a.jpg"}, '"photo" holds media'),
        ({**CHAT, "image_base64": "iVBORw0KGgo"}, '"image_base64" holds media'),
        ({**CHAT, "source_image": "a.jpg"}, '"source_image" holds media'),
        ({"Frage": "Wie geht es?", "chosen": "Mir geht es gut.", "rejected": "Mir geht es schlecht."}, "prompt=Frage"),
    ],
)
def test_every_command_stops_where_the_model_would_miss_the_prompt(reader, row, complaint):
    with pytest.raises(PrefPadError, match=f"line 1: .*{complaint}"):
        reader(write("a.jsonl", [row]))


@pytest.mark.parametrize("more", [{"source_file": "call.wav"}, {"choices": ["Lime", "Rock"]}])
def test_other_columns_are_named_and_the_reading_goes_on(more, caplog):
    assert read(write("a.jsonl", [ROW | more])) == [ROW]
    assert f'"{next(iter(more))}" is not used' in caplog.text


def test_a_text_files_first_question_is_no_header():
    asks = ["Context, please: why did Rome fall?", "Name a fruit."]
    assert prompts(write("a.txt", "\n".join(asks))) == asks


def test_an_empty_prompt_beside_unused_text_stops_until_the_column_is_named():
    write("a.jsonl", [{**ROW, "note": "A close call"}, {**ROW, "prompt": "", "note": "Is it blue?"}])
    with pytest.raises(PrefPadError, match=r"line 2: the row has no prompt.* set prompt=prompt"):
        read("a.jsonl")
    assert len(read("a.jsonl", columns="prompt=prompt")) == 2


def test_every_command_notes_an_unused_remark_and_reads_an_images_path(caplog):
    write("a.jsonl", [{"question": "Q", "image_path": draw("a.png"), "remark": "Too dark", **REPLIES}])
    for replies in (False, True):
        assert [len(found.images) for found in candidates("a.jsonl", replies=replies)] == [1]
    assert caplog.text.count('"remark" is not used') == 2


ASKS = ["Sum up.\nFirst, we met.", "Name a fruit, please."]
QUOTED = '"Sum up.\nFirst, we met."\nName a fruit, please.\n'
FILES = {
    "one-column.csv": f"prompt\n{QUOTED}",
    "plural.csv": f"Prompts\n{QUOTED}",
    "text.tsv": f"text\n{QUOTED}",
    "header.txt": f"prompt\n{QUOTED}",
    "title.csv": 'Prompts\nid;prompt\n1;"Sum up.\nFirst, we met."\n2;Name a fruit, please.\n',
    "list.json": json.dumps(ASKS),
    "lines.jsonl": ASKS,
    "wrapped.json": json.dumps({"name": "mine", "prompts": ASKS}),
    "rows.json": json.dumps({"prompts": [{"prompt": text} for text in ASKS]}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_prompts_is_read_and_training_says_what_it_lacks(name):
    assert prompts(write(name, FILES[name])) == ASKS
    with pytest.raises(PrefPadError, match="found no chosen and rejected replies"):
        read(name)


def test_a_markdown_fence_is_no_prompt():
    assert prompts(write("a.csv", "```csv\nquestion,topic\nWhy?,sky\n```\n")) == [[user("Why?")]]


def test_a_column_of_prompts_with_another_name_is_named_in_the_error():
    with pytest.raises(PrefPadError, match=r'found no prompt\. The columns are "Frage"'):
        prompts(write("a.csv", f"Frage\n{QUOTED}Why?\nHow?\n"))


@pytest.mark.parametrize("turns", [ASKS, [{"content": text} for text in ASKS]])
def test_the_first_of_a_benchmarks_turns_is_the_prompt(turns):
    (found,) = candidates(write("a.jsonl", [{"turns": turns}]))
    assert found.prompt == [user(ASKS[0])] and "later questions" in found.mends[0]


def test_two_outputs_are_a_pair_only_beside_an_instruction():
    with pytest.raises(PrefPadError, match="found no chosen and rejected replies"):
        read(write("a.jsonl", [{"prompt": "Q", "output": ["x", "y"]}]))


def test_columns_name_a_lists_item():
    write("a.jsonl", [{"prompt": "Q", "said": [{"text": "bad"}, {"text": "good"}]}])
    assert read("a.jsonl", columns="chosen=said.1.text,rejected=said.0.text") == [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"}
    ]

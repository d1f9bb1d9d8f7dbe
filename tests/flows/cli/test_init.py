import json
import runpy
import tomllib
from pathlib import Path

import pytest

from blocks.envs.catalog.files import open_path
from rollflow import Episode, Task
from tests.support.endpoint import question
from tests.support.files import read_lines, write, write_lines

TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}
PORTS = [f"{a}{b}" for a in ("Bre", "Cor", "Dov", "Lim", "Pad", "Wex") for b in ("st", "ker", "ford", "ton", "wick")]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def project(cli, rows, *flags):
    summary = cli("init", "p", "--data", write_lines("d.jsonl", rows), *flags, "--json").json
    return summary, read_lines("p/data/train.jsonl"), list(open_path(Path("p/data/test.jsonl"), {}).tasks())


def test_a_table_with_names_of_its_own_becomes_a_project_that_scores_it(cli, serve):
    write("my data.csv", "harbour;Länge\n" + "".join(f"How long is {port}?;{len(port)}\n" for port in PORTS))
    said = cli("init", "my project", "--data", "my data.csv").out
    assert "'harbour' is read as the prompt and 'Länge' as the answer" in said and "cd 'my project'" in said
    train, test = (read_lines(f"my project/data/{side}.jsonl") for side in ("train", "test"))
    asked = [row["messages"][0]["content"] for row in train] + [task["prompt"] for task in test]
    assert sorted(asked) == sorted(f"How long is {port}?" for port in PORTS)
    endpoint = serve(lambda request: str(len(question(request).split()[-1]) - 1))
    figures = cli("eval", "my project/run.toml", "-m", "m", "-b", endpoint.url, "--json").json["envs"]["test"]
    assert figures["correct"] == len(test) and figures["signals"]["overlap"] == 1


@pytest.mark.parametrize(
    ("row", "evaluator", "reply"),
    [
        ({"question": "Tide at {}?", "answer": "It is 1,200 cm.\n#### 1,200"}, "math", "It is 1,200 cm.\n#### 1,200"),
        ({"problem": "Tide at {}?", "solution": "So \\boxed{12}.", "answer": "12"}, "math", "So \\boxed{12}."),
        ({"question": "Tide at {}?", "choices": ["low", "high"], "answer": "high"}, "choice", "B"),
        ({"question": "Tide at {}?", "answers": ["high", "full"]}, "exact", "high"),
        ({"question": "Tide at {}?", "answer": {"cm": 3}}, "json", '{"cm": 3}'),
        ({"prompt": "Tide at {}?", "completion": "It is high at noon and low at dusk."}, "evaluator:score", None),
    ],
)
def test_the_held_out_file_holds_the_users_own_tasks(cli, row, evaluator, reply):
    name, prompt = next(iter(row.items()))
    summary, train, test = project(cli, [row | {name: prompt.format(port)} for port in PORTS])
    original = {task.fingerprint: task for task in open_path(Path("d.jsonl"), {}).tasks()}
    assert [task.answer for task in test] == [original[task.fingerprint].answer for task in test]
    assert summary["evaluator"] == evaluator and len(train) + len(test) == len(PORTS)
    assert open_path(Path("p/data/test.jsonl"), {}).evaluator == open_path(Path("d.jsonl"), {}).evaluator
    assert {example["messages"][-1]["content"] for example in train} == {reply or row["completion"]}


def test_conversations_keep_their_turns_tools_and_masks(cli):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "tide", "arguments": "{}"}}]}
    turns = [[*chat(f"Hello from {port}", "Go away", f"Tide at {port}?"), call] for port in PORTS]
    for messages in turns:
        messages[1]["weight"] = 0
    summary, train, test = project(cli, [{"messages": messages, "tools": [TOOL]} for messages in turns])
    assert summary["evaluator"] == "tool-call" and len(train) + len(test) == len(PORTS)
    assert [message["trainable"] for message in train[0]["messages"]] == [False, False, False, True]
    assert train[0]["tools"] == test[0].tools == [TOOL] and test[0].answer == [{"name": "tide", "arguments": {}}]


def test_a_repeated_prompt_stays_on_one_side(cli):
    _, train, test = project(cli, [{"messages": chat(f"Tide at {port}?", "high")} for port in PORTS * 2])
    assert {row["messages"][0]["content"] for row in train}.isdisjoint(
        task.messages[0]["content"][0]["text"] for task in test
    )
    assert len(train) + len(test) == 2 * len(PORTS)


def test_prompts_alone_are_learned_from_by_reward(cli):
    summary, *_ = project(cli, [{"prompt": f"Describe {port}."} for port in PORTS])
    plan = cli("train", "p/run.toml", "--dry-run", "--json").json
    assert plan["config"]["training"]["method"] == "grpo" and "has no answers" in summary["notices"][0]


def test_the_example_project_trains(cli, tiny_model):
    cli("init", "example")
    assert tomllib.loads(Path("example/run.toml").read_text())["promote"]["name"] == "example"
    small = (f"model.name={tiny_model}", "training.max_steps=2", "eval.max_examples=3", "eval.max_tokens=2")
    summary = cli("train", "example/run.toml", *small, "--json").json
    assert (summary["training"]["steps"], summary["promotion"]["tasks"]) == (2, 3)


def test_word_overlap_counts_the_characters_of_scripts_without_spaces(cli):
    cli("init", "p")
    score = runpy.run_path("p/evaluator.py")["score"]
    pairs = [("a b c d", "A, b."), ("東京です", "東京"), ("a", "")]
    rewards = [score(Task("?", answer), Episode("t", artifacts={"answer": reply})).reward for answer, reply in pairs]
    assert rewards == pytest.approx([2 / 3, 2 / 3, 0])


def test_bad_input_writes_and_overwrites_nothing(cli):
    rows = [{"city": port, "size": 1, "tide": "high"} for port in PORTS]
    assert "--prompt and --answer" in cli("init", "p", "--data", write_lines("d.jsonl", rows), status=2).err
    misspelt = cli("init", "p", "--data", "d.jsonl", "--prompt", "citty", status=2).err
    assert "--prompt names 'citty'" in misspelt and "Did you mean 'city'" in misspelt
    assert "args" not in cli("init", "p", "--data", write("d.csv", "city,size,tide\na,1,b\n"), status=2).err
    checks = cli("init", "p", "--data", write("d.csv", "question,__expected\na,contains: b\n"), status=2).err
    assert "Write the reference itself" in checks and "args" not in checks
    assert "does not exist" in cli("init", "p", "--data", "absent.csv", status=3).err
    assert "too few" in cli("init", "p", "--data", write("two.csv", "question,answer\na,b\nc,d\n"), status=2).err
    assert not Path("p").exists()
    mine = write("p/evaluator.py", "mine")
    assert "already has evaluator.py" in cli("init", "p", status=2).err
    assert [*Path("p").iterdir()] == [mine] and mine.read_text() == "mine"
    named = cli("init", "q", "--data", "d.jsonl", "--prompt", "city", "--answer", "tide", "--json").json
    assert json.loads(Path(named["path"], "data/test.jsonl").read_text().splitlines()[0])["metadata"] == {"size": 1}


def test_an_id_column_is_neither_prompt_nor_answer(cli):
    write("d.csv", "ID,Harbour,State\n" + "".join(f"{at},{port},low\n" for at, port in enumerate(PORTS)))
    assert "'Harbour' is read as the prompt and 'State' as the answer" in cli("init", "p", "--data", "d.csv").out


def test_of_two_unnamed_columns_the_one_that_repeats_is_the_answer(cli):
    write("d.csv", "state,harbour,\n" + "".join(f"{('low', 'high')[len(port) % 2]},{port},\n" for port in PORTS))
    assert "'harbour' is read as the prompt and 'state' as the answer" in cli("init", "p", "--data", "d.csv").out

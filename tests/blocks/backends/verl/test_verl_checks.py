"""What is refused before anything is paid for, and how verl's failures are read."""

import pytest

from blocks.backends.registry import backend_of
from blocks.backends.verl.checkpoints import VerlCheckpoints
from blocks.backends.verl.failures import explain
from blocks.backends.verl.interpreter import INSTALL_COMMANDS
from flows.engine.planning import run_file_schema
from rollflow.config.compose import Request, compose
from rollflow.errors import Missing, Outage
from tasks.planning.planning import make_plan
from tests.support.files import ROOT

ELSEWHERE = "stages.train.work_pool=gpu"


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["training.method=reinforce"], "Use sft, grpo, rloo, or"),
        (["training.lr_schedule=linear"], "Use constant or cosine"),
        (["model.dtype=float32"], "Use auto or bfloat16"),
        (["training.micro_batch_size=2"], "Use training.max_pass_tokens"),
        (["training.asynchronous.enable=true"], "on policy"),
        (["training.method=sft", "training.eval_before_train=true"], "only after a step"),
        (["training.kl_beta=0.1", "rounds=2"], "measures it from the base model"),
        (["env.right.id=alphabet-sort", "env.right.name=right"], "takes the chat agent alone"),
        (["env.right.temperature=1"], "left has 0.7, right has 1"),
        (["env.right.rollouts_per_example=2"], "one group size"),
        (["verl_config.gpus=3"], "16 rollouts equally among 3 GPUs"),
        (['verl_config.rl_overrides=["trainer.nnodes=2"]'], "trainer.nnodes is Rollflow's to decide"),
        (['verl_config.rl_overrides=["~data.custom_cls"]'], "data.custom_cls is Rollflow's to decide"),
        (['verl_config.rl_overrides=["--multirun"]'], "must be one Hydra override"),
    ],
)
def test_what_verl_cannot_honour_is_refused(cli, project, overrides, said):
    assert said in cli("train", "rl.toml", "--dry-run", ELSEWHERE, *overrides, status=2).err


def test_an_override_that_verl_does_not_know_is_refused(cli, project):
    refused = cli("train", "rl.toml", 'verl_config.rl_overrides=["trainer.no_such=1"]', status=2)
    assert "trainer.no_such" in refused.err and "Correct verl_config.rl_overrides" in refused.err


@pytest.mark.parametrize(
    ("override", "versions", "said"),
    [
        ("verl_config.python=null", {}, '"verl[vllm]==0.9.1" wheel`, then'),
        ("verl_config.python=no/python", {}, "there is no program no/python"),
        ("verl_config.python=false", {}, "does not run as the Python"),
        ("seed=0", {"verl": "0.7.0"}, "has verl 0.7.0"),
        ("seed=0", {"vllm": None}, "without vllm"),
        ("verl_config.gpus=4", {}, "shows 2 NVIDIA GPUs"),
    ],
)
def test_a_machine_that_cannot_train_gives_status_3_before_any_stage(cli, project, home, override, versions, said):
    project.script(versions=versions)
    assert said in cli("train", "rl.toml", override, status=3).err
    assert not (home / "runs").exists()


def test_the_manual_gives_the_install_that_the_messages_give():
    assert "\n".join(INSTALL_COMMANDS) in (ROOT / "docs" / "backends.md").read_text()


def test_with_a_work_pool_the_machine_is_checked_on_the_worker(cli, project):
    plan = make_plan(
        compose(Request("train", "rl.toml", (ELSEWHERE, "verl_config.python=no/python"), {}), run_file_schema)
    )
    assert plan.missing == []
    with pytest.raises(Missing, match="there is no program"):
        backend_of(plan).check_machine(plan)


@pytest.mark.parametrize(
    ("output", "kind", "said"),
    [
        (
            "ModuleNotFoundError: No module named 'flash_attn'",
            Missing,
            "'flash_attn'. verl's environment is incomplete",
        ),
        ("ImportError: optional\n[rank0]: KeyError: 'x'\nChildFailedError: rank 0", Outage, "status 1: KeyError: 'x'."),
        ("\x1b[36mlast words\x1b[0m\n", Outage, "status 1: last words."),
    ],
)
def test_a_failure_is_read_from_this_launch_alone(tmp_path, output, kind, said):
    earlier = "CUDA out of memory\n"
    (tmp_path / "log").write_text(f"{earlier}$ python\n{output}")
    error = explain(tmp_path / "log", len(earlier), 1, tmp_path / "log")
    assert type(error) is kind and said in str(error)


@pytest.mark.parametrize(
    ("tracker", "logged", "resumed"), [("4", 4, 4), ("2", 4, 2), ("", 4, 2), ("6", 5, 4), ("", 2, 0)]
)
def test_only_a_checkpoint_that_is_whole_and_logged_is_resumed(tmp_path, tracker, logged, resumed):
    checkpoints = VerlCheckpoints(tmp_path)
    for step in (2, 4, 6):
        checkpoints.path(step).mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(tracker)
    assert checkpoints.rewind(logged) == resumed
    assert checkpoints.whole(99) == list(range(2, resumed + 1, 2))

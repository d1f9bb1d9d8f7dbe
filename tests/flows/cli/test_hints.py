import pytest


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("trian run.toml", "`rollflow train`"),
        ("evaluate sums", "`rollflow eval`"),
        ("transcript abc", "`rollflow transcripts`"),
        ("serve tiny", "`rollflow models serve`"),
        ("models exprot tiny", "`rollflow models export`"),
        ("runs ls", "mean `rollflow runs list`?"),
        ("run.toml", "`rollflow train run.toml`"),
        ("frobnicate", "'frobnicate'. Use one of: "),
        ("runs", "Name a command: list, show, gc."),
        ("--verison", "`--version`"),
        ("train run.toml --dryrun", "`--dry-run`"),
        ("train run.toml --dry", "`--dry-run`"),
        ("train run.toml --learning-rate 1e-4", "`training.learning_rate=VALUE`"),
        ("train run.toml --lr=1e-4", "`training.learning_rate=VALUE`"),
        ("train run.toml --model m", "`model.name=VALUE`"),
        ("eval sums --temprature 1", "`--temperature`"),
        ("eval sums --refresh scores", "Did you mean 'score'?"),
    ],
)
def test_a_mistyped_command_or_flag_leads_to_the_right_one(cli, typed, hint):
    assert hint in cli(*typed.split(), status=2).err

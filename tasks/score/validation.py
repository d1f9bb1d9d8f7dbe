from blocks.plan import EnvPlan, Plan
from blocks.storage import Entry
from tasks.score.stage import ScoreEpisodes


class ScoreValidation(ScoreEpisodes):
    """Of a sweep's trial. Errors do not fail it: a diverged model's replies may crash the evaluator, and then lose."""

    def __init__(self, plan: Plan, env: EnvPlan, models: Entry, tasks: Entry, episodes: Entry) -> None:
        super().__init__(plan, env, models, tasks, episodes, held_out=True)

    def failure(self, entry: Entry) -> None:
        return None

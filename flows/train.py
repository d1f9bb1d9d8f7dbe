"""`python -m flows.train`: resolve → dataset → rollout → score → curate → train → gate → promote."""

from functools import partial

from blocks.plan import Plan
from flows.engine.graph import Graph, Node
from flows.eval import roll_out_and_score
from tasks.curate.stage import Curate
from tasks.dataset.stage import LoadTasks, LoadTrainingFile
from tasks.planning.stage import Resolve, ResolveNextRound
from tasks.promote.contenders import ResolveContenders
from tasks.promote.stage import Promote
from tasks.rollout.stage import Rollout
from tasks.score.stage import ScoreEpisodes
from tasks.train.rl.stage import RlTraining
from tasks.train.sft.stage import SupervisedTraining


def train(graph: Graph, plan: Plan) -> None:
    models = graph.add("resolve", Resolve)
    file = [graph.add("dataset", LoadTrainingFile.for_training, after=models)] if plan.train_file else []
    validation = [graph.add("dataset", LoadTrainingFile.for_validation, after=models)] if plan.val_file else []
    tasks = [graph.add("dataset", LoadTasks, *file, env=env, after=models) for env in plan.envs]
    while True:
        trained: list[Node] = []
        if plan.config.training.train_file or plan.config.sft.train_file:
            trained = [graph.add("train", SupervisedTraining, models, *file, *validation)]
        if plan.has_sft and not plan.config.training.train_file:
            episodes, scores = roll_out_and_score(graph, plan, models, tasks, *trained)
            rows = graph.add("curate", Curate.of_run, tasks, episodes, scores)
            stage = SupervisedTraining.continuing if trained else SupervisedTraining
            trained = [graph.add("train", stage, models, rows, *trained, *validation)]
        if plan.has_rl:
            trained = [graph.add("train", RlTraining, models, tasks, *trained)]
        pair = graph.add("resolve", ResolveContenders, models, *trained, tasks, *file, side="incumbent")
        evidence = gate(graph, plan, models, pair, trained[0], tasks)
        promotion = graph.add("promote", Promote, pair, models, *trained, tasks, *evidence)
        if not graph.next_round():
            return
        models = graph.add("resolve", ResolveNextRound, models, *trained, after=promotion)


def gate(graph: Graph, plan: Plan, models: Node, pair: Node, trained: Node, tasks: list[Node]) -> list[list[Node]]:
    """Each model's scores on the held-out tasks, by the same stages as in `rollflow eval`."""
    scores: dict[str, list[Node]] = {"incumbent": [], "candidate": []}
    for env, own in zip(plan.envs, tasks, strict=True):
        episodes = None
        for side in scores:
            roll_out, score = partial(Rollout.held_out, side), partial(ScoreEpisodes, held_out=True)
            episodes = graph.add("rollout", roll_out, pair, own, trained, env=env, side=side, after=episodes)
            scores[side].append(graph.add("score", score, models, own, episodes, env=env, side=side))
    return list(scores.values())


if __name__ == "__main__":
    from flows.cli.main import main

    main("train")

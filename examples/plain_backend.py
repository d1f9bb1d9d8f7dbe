"""A whole backend: SFT of all weights by plain SGD. docs/architecture.md says how to register it."""

from blocks.backends.base import LoopBackend, SupervisedData, Trained, TrainingRun, refuse
from blocks.plan import Plan
from rollflow.config.table import Table


class PlainConfig(Table):
    """Read by the `plain` backend alone."""

    momentum: float = 0.9
    """Of SGD."""


class Plain(LoopBackend):
    table = PlainConfig  # [plain_config] in the run file, and part of the stage's key

    def check(self, plan: Plan) -> None:
        if plan.model.lora_rank:
            refuse(plan, "model.lora_rank", "plain trains all weights", "Set it to 0")

    def train_sft(self, run: TrainingRun, data: SupervisedData) -> Trained:
        import torch  # Only here, since every command imports this file.

        from blocks.models.loading import load_merged_model

        model, curve = load_merged_model(run.start, device="cpu").requires_grad_(), []
        optimizer = torch.optim.SGD(model.parameters(), momentum=PlainConfig.of(run.config).momentum)
        for step, (rows, rate) in enumerate(zip(data.batches, data.learning_rates, strict=True), 1):
            run.job.check()  # Raises on Ctrl-C and on the stage's timeout.
            samples = data.rows.samples(rows)
            tokens, loss = sum(sample.trained_tokens for sample in samples), torch.zeros(())
            for sample in samples:  # A token's weight is 1 if it is trained, else 0.
                ids, weights = torch.tensor(sample.ids), torch.tensor(sample.weights)
                losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
                loss = loss + losses @ weights[1:] / tokens
            loss.backward()
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
            curve.append({"step": step, "loss": loss.item(), "trained_tokens": tokens})
            data.on_point(curve[-1])
        model.save_pretrained(run.checkpoint)
        return Trained(curve)

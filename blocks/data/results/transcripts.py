"""Plain transcripts: `task_id`, `reward` and the conversation, from any tool."""

from blocks.data.results.records import UNNUMBERED, Reading, add_turns, judged, keep_reference
from blocks.data.rows.fields import Record, as_count, as_id, as_objects, as_signals, as_tools, first_of, shown
from rollflow.errors import BadInput
from rollflow.records import Episode

# Transcripts that name no dataset are taken to share one, so that two files pool and compare.
UNNAMED_DATASET = "transcripts"


def read_transcript(name: str, record: Record, trajectory: str | None) -> Reading:
    conversation = first_of(record, "messages", "traj")
    if not record.get("error") and (conversation is None or not {"reward", "is_correct"} & record.keys()):
        raise BadInput(
            f"a transcript needs 'task_id', 'reward', and 'messages' or 'traj'. This one has {shown(list(record))}."
        )
    attempt = as_count(first_of(record, "attempt", "trial"), "attempt or trial")
    outcome = judged(
        as_id(record.get("task_id"), "task_id"),
        UNNUMBERED if attempt is None else attempt,
        record.get("reward"),
        record.get("is_correct"),
        record.get("error"),
        signals=as_signals(record.get("signals"), "signals"),
        reason=record["reason"] if isinstance(record.get("reason"), str) else None,
    )
    turns = as_objects(conversation, "messages")

    def add_steps(episode: Episode) -> None:
        keep_reference(episode, record)
        add_turns(episode, [], turns, episode.intern_tools(as_tools(first_of(record, "tools", "functions"))))

    dataset, model = str(record.get("dataset") or ""), str(record.get("model") or "")
    return Reading(outcome, add_steps, dataset or name, dataset or UNNAMED_DATASET, model or None)

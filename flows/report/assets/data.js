// The index is read once. A block of transcripts is read when one of them is shown or searched.

const COLUMNS = ["set", "block", "line", "env", "task", "attempt", "step", "reward", "status", "truncated", "asked", "said"];
const BLOCKS_KEPT = 16;
const blocks = new Map();

async function unpack(id) {
  const binary = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

async function loadIndex() {
  const index = await unpack("index");
  const counts = new Map();
  const rows = index.rows.map((cells) => {
    const row = {};
    COLUMNS.forEach((name, at) => (row[name] = cells[at]));
    const group = `${row.set}/${row.env}`;
    counts.set(group, (counts.get(group) ?? 0) + 1);
    row.id = `${group}/${counts.get(group)}`;
    return row;
  });
  const byTask = Map.groupBy(rows, (row) => row.task);
  const flips = index.flips.map((flip) => {
    const [env, task] = [flip.envs[0], flip.task_id];
    const sides = [0, 1].map((at) => byTask.get(task).filter((r) => r.set === flip.sets[at] && r.env === flip.envs[at]));
    return { ...flip, id: `${flip.pair}/${env}/${task}`, set: flip.pair, status: flip.change, env, task, sides };
  });
  return { rows, flips, byTask };
}

async function contentOf(row) {
  if (!blocks.has(row.block)) {
    if (blocks.size >= BLOCKS_KEPT) blocks.delete(blocks.keys().next().value);
    blocks.set(row.block, unpack(`block-${row.block}`));
  }
  return (await blocks.get(row.block))[row.line];
}

function patternFor(query) {
  return query ? new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
}

// Gives the rows that match, or null once `carryOn(share done)` says to stop.
async function search(rows, pattern, carryOn) {
  const found = new Set();
  let done = 0;
  for (const inBlock of Map.groupBy(rows, (row) => row.block).values()) {
    for (const row of inBlock) {
      const { messages, error, reason, facts, extras } = await contentOf(row);
      const texts = messages.flatMap((message) => [message.text, message.thinking, ...(message.calls ?? []).flat()]);
      texts.push(row.task, error, reason, ...extras.map(([, text]) => text), facts.find(([name]) => name === "expected")?.[1]);
      if (texts.some((text) => text && pattern.test(text))) found.add(row);
    }
    if (!carryOn((done += inBlock.length) / rows.length)) return null;
  }
  return found;
}

// One transcript, and the two sides of a flipped task.

const MOST_ATTEMPTS_LINKED = 64;

function messageView(message, pattern, note) {
  const text = (className, words) => element("div", `text ${className}`, highlighted(words, pattern));
  const { role, name, thinking, calls = [] } = message;
  return element(
    "div",
    `message ${role}`,
    element("div", "role", name ? `${role} · ${name}` : role, note && element("span", "faint", note)),
    thinking && folded("reasoning", "Reasoning", () => text("", thinking), true),
    message.text && text(role === "tool" ? "code" : "", message.text),
    calls.map(([tool, given]) => element("div", "call", element("div", "role", "tool call"), text("code", `${tool} ${given}`))),
    !thinking && !message.text && !calls.length && element("div", "faint", "(empty)"),
  );
}

// A step that continues the one before shows what it adds. Any other shows from where it differs.
function stepViews({ messages, steps }, pattern) {
  const views = (indices) => indices.map((index) => messageView(messages[index], pattern));
  if (!steps.length) return [...views([...messages.keys()]), element("p", "faint", "No reply was recorded.")];
  let history = [];
  let shown = [];
  const played = steps.flatMap((step, at) => {
    history = [...history.slice(0, step.keep), ...step.add];
    let same = 0;
    while (same < shown.length && shown[same] === history[same]) same++;
    const parts = [];
    if (same < shown.length) {
      const kept = history.slice(0, same);
      parts.push(element("div", "rewritten", `Step ${at + 1} was given a rewritten history`));
      if (same) parts.push(folded("kept", `Unchanged: ${same} of ${shown.length} messages`, () => views(kept)));
    }
    parts.push(...views(history.slice(same)));
    const notes = [steps.length > 1 && `step ${at + 1}`, step.finish === "length" && "cut off at the token limit"];
    if (step.reply === null) parts.push(element("p", "faint", `Step ${at + 1} got no reply.`));
    else parts.push(messageView(messages[step.reply], pattern, notes.filter(Boolean).join(" · ")));
    shown = step.reply === null ? history : [...history, step.reply];
    return parts;
  });
  // Another tool's transcript may go on after the last reply.
  const inSteps = new Set(steps.flatMap((step) => [...step.add, step.reply]));
  const unseen = [...messages.keys()].filter((index) => !inSteps.has(index));
  return [...played, unseen.length > 0 && element("p", "faint", "Not part of any step"), ...views(unseen)];
}

async function transcriptView(row, pattern, ...belowFacts) {
  const content = await contentOf(row);
  const facts = [["task", row.task], ...content.facts];
  return element(
    "article",
    "",
    element("div", "heading", badges(row), element("span", "faint", placeOf(row)), link("permalink", alone(row), "Link")),
    element("dl", "", facts.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value)))),
    ...belowFacts,
    content.error && element("p", "alert text", highlighted(content.error, pattern)),
    content.reason &&
      element(
        "div",
        "reason",
        element("div", "role", "evaluator"),
        element("div", content.error ? "text code" : "text", highlighted(content.reason, pattern)),
      ),
    stepViews(content, pattern),
    content.extras.map(([name, text]) =>
      folded("extra", name, () => element("div", "text code", highlighted(text, pattern)), Boolean(pattern?.test(text))),
    ),
  );
}

function alone(row) {
  return { ...NO_FILTERS, view: "transcripts", open: row.id };
}

function attemptLinks(label, rows, current, changesFor) {
  const start = Math.max(0, rows.indexOf(current) - MOST_ATTEMPTS_LINKED / 2);
  const links = rows.slice(start, start + MOST_ATTEMPTS_LINKED).map((row) => {
    const made = link(`badge ${row.status}`, changesFor(row), rounded(row.reward) || row.status);
    made.title = placeOf(row);
    made.ariaCurrent = String(row === current);
    return made;
  });
  const more = rows.length > links.length && element("span", "faint", `of ${counted(rows.length)}`);
  return element("div", "attempts", element("span", "faint", label), links, more);
}

function rowDetail(row, pattern, index) {
  const siblings = index.byTask.get(row.task).filter((other) => other.env === row.env);
  const groups = siblings.length > 1 ? [...Map.groupBy(siblings, (other) => other.set)] : [];
  const links = groups.map(([set, rows]) => attemptLinks(`This task in ${set}`, rows, row, ({ id }) => ({ open: id })));
  return transcriptView(row, pattern, links);
}

async function flipDetail(flip, pattern, state) {
  const columns = flip.sides.map(async (rows, at) => {
    const side = at ? "right" : "left";
    const typical = (flip.change === "fixed") === Boolean(at) ? "passed" : "failed";
    const row = rows.find(({ id }) => id === state[side]) ?? rows.find(({ status }) => status === typical);
    const links = rows.length > 1 && attemptLinks("Attempts", rows, row, ({ id }) => ({ open: flip.id, [side]: id }));
    return element("div", "", element("h2", "", flip.sets[at]), await transcriptView(row, pattern, links));
  });
  return element("div", "sides", await Promise.all(columns));
}

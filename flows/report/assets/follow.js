// Under `--follow`, the overview is replaced where it changed, and new transcripts reload the page.

const POLL_MS = 2000;
const STALE_MS = 90_000;
const { version, updates } = document.documentElement.dataset;
const sectionsOf = (root) => [...root.querySelectorAll("section")];
const titleOf = (section) => section.querySelector(".stage").textContent;

function currentPlace() {
  const top = byId("sections").getBoundingClientRect().top;
  const at = sectionsOf(document).find((section) => section.getBoundingClientRect().bottom > top);
  return {
    section: at && [titleOf(at), at.getBoundingClientRect().top],
    scrolls: ["list", "detail"].map((id) => [id, byId(id).scrollTop]),
    focus: document.activeElement.name,
  };
}

function returnToSection({ section }) {
  const at = section && sectionsOf(document).find((other) => titleOf(other) === section[0]);
  if (at) byId("sections").scrollTop += at.getBoundingClientRect().top - section[1];
}

// Until its image is decoded, a chart has no height.
const decoded = (root) => Promise.allSettled([...root.querySelectorAll("img")].map((image) => image.decode()));

async function replaceOverview(html) {
  const fresh = element("div");
  fresh.innerHTML = html;
  await decoded(fresh);
  const [place, old, container] = [currentPlace(), sectionsOf(document), byId("sections")];
  const kept = sectionsOf(fresh).map((section) => {
    const same = old.findIndex((other) => other.innerHTML === section.innerHTML);
    return same < 0 ? section : Object.assign(old.splice(same, 1)[0], { id: section.id });
  });
  for (const section of old) section.remove();
  kept.forEach((section, at) => container.children[at] === section || container.insertBefore(section, container.children[at]));
  const [nav, freshNav] = [byId("overview").firstElementChild, fresh.firstElementChild];
  if (nav.innerHTML !== freshNav.innerHTML) nav.replaceChildren(...freshNav.children);
  returnToSection(place);
}

// A script is the one way in which a page opened from disk can read another file. Gives null if it is gone.
function readUpdate() {
  return new Promise((resolve) => {
    const script = Object.assign(element("script"), { src: `./${updates}?${Date.now()}` });
    script.onload = script.onerror = ({ type }) => {
      script.remove();
      resolve(type === "load" ? globalThis.rollflowUpdate : null);
    };
    document.head.append(script);
  });
}

async function follow() {
  let overview;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    const update = await readUpdate();
    const wanted = update?.version ?? "the last";
    const isTyping = FILTERS.some((name) => control(name).dataset.pending);
    // Once for each version, or a copy of this page, which nothing rewrites, would reload for ever.
    if (wanted !== version && history.state?.reloaded !== `${version} ${wanted}` && !isTyping) {
      history.replaceState({ reloaded: `${version} ${wanted}`, place: currentPlace() }, "");
      return location.reload();
    }
    const isLive = update && Date.now() - 1000 * update.time < STALE_MS;
    Object.assign(byId("following"), {
      className: `badge ${isLive ? "running" : "error"}`,
      textContent: isLive ? "Following" : "No longer updated",
    });
    if (update && update.overview !== overview) await replaceOverview((overview = update.overview));
  }
}

if (history.state?.place) {
  const { place, reloaded } = history.state;
  await decoded(document);
  returnToSection(place);
  for (const [id, top] of place.scrolls) byId(id).scrollTop = top;
  if (place.focus) control(place.focus)?.focus();
  history.replaceState({ reloaded }, "");
}
if (version) {
  Object.assign(byId("following"), { hidden: false, textContent: "Following" });
  follow();
}

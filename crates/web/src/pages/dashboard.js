// The server makes every page. This signs in, fetches them, and keeps them fresh.
// Only the server's own templates are ever parsed as HTML; all other text is set as text.

const REFRESH_MS = 2000;
const PART_REFRESH_MS = 30000;
/** A page that is slow to make is asked for that much less often. */
const REST = 20;
const TYPING_MS = 250;
const LOG_TAIL = 100000;

/**
 * @param {string} selector
 * @param {ParentNode} within
 */
function find(selector, within = document) {
  const found = within.querySelector(selector);
  if (!(found instanceof HTMLElement)) throw new Error(`the page has no ${selector}`);
  return found;
}

const page = find("#page");
/** Ends the work for the address that was last shown. */
let visit = new AbortController();
/** @type {Map<Element, AbortController>} The parts of the page that look after themselves. */
const widgets = new Map();

/** @param {unknown} error */
const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function whenVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** The server's word that a request is at fault, which asking again would not change. */
class Refusal extends Error {}

/**
 * @param {string} address
 * @param {{method?: string, body?: object, signal?: AbortSignal, token?: string}} options
 */
async function ask(address, { method, body, signal, token = localStorage.token } = {}) {
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(address, { method, signal, headers, body: JSON.stringify(body) });
  if (response.ok) return response;
  const { message } = (await response.json()).error;
  if (response.status === 401 && token === localStorage.token) signOut();
  throw response.status === 429 || response.status >= 500 ? new Error(message) : new Refusal(message);
}

/** @param {Response} response */
async function parse(response) {
  const template = document.createElement("template");
  template.innerHTML = await response.text();
  return template.content;
}

/**
 * A search that the server cut short is carried on until the page is full.
 * @param {AbortSignal} signal
 */
async function fetchPage(signal) {
  const main = find("main", await parse(await ask(location.pathname + location.search, { signal })));
  for (let link; (link = main.querySelector("[data-further]")?.getAttribute("href")); ) {
    const more = await parse(await ask(link, { signal }));
    find("tbody", main).append(...find("tbody", more).children);
    find(".pager", main).replaceWith(find(".pager", more));
  }
  return main;
}

/**
 * Changes only what differs, so that focus, scrolling and selections stay.
 * @param {ChildNode} shown
 * @param {ChildNode} fresh
 */
function update(shown, fresh) {
  if (!(shown instanceof Element && fresh instanceof Element) || shown.tagName !== fresh.tagName) {
    if (!shown.isEqualNode(fresh)) shown.replaceWith(fresh);
  } else if (shown.hasAttribute("data-keep") || fresh.hasAttribute("data-keep")) {
    if (shown.getAttribute("data-keep") !== fresh.getAttribute("data-keep")) shown.replaceWith(fresh);
  } else if (!shown.isEqualNode(fresh)) {
    shown.getAttributeNames().forEach((name) => fresh.hasAttribute(name) || shown.removeAttribute(name));
    for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
    const former = Map.groupBy([...shown.childNodes].reverse(), keyOf);
    const pairs = [...fresh.childNodes].map((child) => ({ child, match: former.get(keyOf(child))?.pop() }));
    [...former.values()].flat().forEach((child) => child.remove());
    pairs.forEach(({ child, match }, index) => {
      const there = shown.childNodes[index] ?? null;
      if (there !== match) shown.insertBefore(match ?? child, there);
      if (match) update(match, child);
    });
  }
}

/**
 * What a node stands for, so that the focus never passes to another job or another action.
 * @param {ChildNode} node
 */
function keyOf(node) {
  const lead = node instanceof HTMLTableRowElement ? node.querySelector("a") : node;
  return lead instanceof Element ? (lead.getAttribute("href") ?? lead.getAttribute("data-post")) : null;
}

/**
 * @param {HTMLElement} main
 * @param {boolean} isSamePage
 */
function display(main, isSamePage) {
  document.title = `${main.dataset.title} · Apportion`;
  if (isSamePage && page.firstChild) update(page.firstChild, main);
  else page.replaceChildren(main);
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `/${location.pathname.split("/")[1]}` ? "page" : null;
  }
  tendWidgets();
}

function tendWidgets() {
  for (const [element, life] of widgets) {
    if (element.isConnected) continue;
    life.abort();
    widgets.delete(element);
  }
  for (const [kind, run] of Object.entries({ part: refreshPart, log: followLog, editor: edit })) {
    for (const element of page.querySelectorAll(`[data-${kind}]`)) {
      if (widgets.has(element) || !(element instanceof HTMLElement)) continue;
      const life = new AbortController();
      widgets.set(element, life);
      run(element, element.dataset[kind] ?? "", life.signal);
    }
  }
}

/** @param {string} message */
function errorPage(message) {
  const main = document.createElement("main");
  main.dataset.title = "Error";
  main.append(Object.assign(document.createElement("p"), { className: "empty", textContent: message }));
  return main;
}

/** @param {string} cause Empty once the server answers again. */
function setStale(cause) {
  document.body.classList.toggle("stale", cause !== "");
  find("#contact").textContent = cause && `This page is not up to date: ${cause}.`;
}

/**
 * Shows the present address until another is shown.
 * @param {boolean} isSamePage
 */
async function show(isSamePage) {
  visit.abort();
  const { signal } = (visit = new AbortController());
  while (!signal.aborted) {
    const began = performance.now();
    try {
      const main = await fetchPage(signal);
      const isLive = "live" in main.dataset;
      display(main, isSamePage);
      setStale("");
      isSamePage = true;
      if (!isLive) return;
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal && isSamePage) return setStale(error.message);
      if (error instanceof Refusal) return display(errorPage(error.message), false);
      setStale(error instanceof TypeError ? "the server cannot be reached" : messageOf(error));
    }
    await sleep(Math.max(REFRESH_MS, Math.min(PART_REFRESH_MS, (performance.now() - began - 100) * REST)));
    await whenVisible();
  }
}

/** @param {string} address */
function go(address) {
  history.pushState(null, "", address);
  notify("");
  scrollTo(0, 0);
  page.focus({ preventScroll: true });
  show(false);
}

/** @param {string} message */
function notify(message) {
  find("#notice").textContent = message;
}

/**
 * @param {HTMLElement} element
 * @param {string} address
 * @param {AbortSignal} signal
 */
async function refreshPart(element, address, signal) {
  while (!signal.aborted) {
    try {
      element.replaceChildren(await parse(await ask(address, { signal })));
      await sleep(PART_REFRESH_MS);
    } catch {
      // The page around it says what is wrong.
      await sleep(REFRESH_MS);
    }
    await whenVisible();
  }
}

/**
 * As a terminal would show it, less the colours: a progress bar is its last state.
 * @param {string} text
 */
function legible(text) {
  // eslint-disable-next-line no-control-regex
  const lines = text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\n");
  return lines.map((line) => line.split("\r").filter(Boolean).at(-1) ?? "").join("\n");
}

/**
 * @param {HTMLElement} element
 * @param {string} address
 * @param {AbortSignal} life
 */
async function followLog(element, address, life) {
  while (!life.aborted) {
    // A browser has only six connections to a server, so a hidden tab gives its own up.
    const hiding = new AbortController();
    const signal = AbortSignal.any([life, hiding.signal]);
    document.addEventListener("visibilitychange", () => hiding.abort(), { signal });
    try {
      const response = await ask(`${address}?follow=true&tail=${LOG_TAIL}`, { signal });
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      for (let text = "", piece; (piece = (await reader?.read())?.value) !== undefined; ) {
        const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
        text = (text + piece).slice(-LOG_TAIL);
        element.textContent = legible(text);
        if (isAtEnd) element.scrollTop = element.scrollHeight;
      }
      return;
    } catch (error) {
      if (!signal.aborted && !(error instanceof TypeError)) element.textContent = messageOf(error);
      if (error instanceof Refusal) return;
    } finally {
      hiding.abort();
    }
    await sleep(REFRESH_MS);
    await whenVisible();
  }
}

/**
 * Edits are kept with the revision that they began from, and outlast leaving the page.
 * @param {HTMLElement} editor
 * @param {string} revision
 */
function edit(editor, revision) {
  const area = /** @type {HTMLTextAreaElement} */ (find("textarea", editor));
  const past = /** @type {HTMLSelectElement} */ (find("#past", editor));
  const [copy, verdict, replayed] = [".editor pre", "#verdict", "#replayed"].map((it) => find(it, editor));
  const [replay, discard, apply] = ["#replay", "#discard", "#apply"].map((it) => find(it, editor));
  /** @type {{text: string, replaces: string}} */
  const draft = JSON.parse(sessionStorage.draft ?? "null") ?? { text: area.value, replaces: revision };
  let checking = new AbortController();
  let replaying = new AbortController();

  async function check() {
    checking.abort();
    replaying.abort();
    const { signal } = (checking = new AbortController());
    const isEdited = (draft.text = area.value) !== area.defaultValue;
    if (!isEdited) draft.replaces = revision;
    find("#overtaken", editor).hidden = draft.replaces === revision;
    sessionStorage.draft = JSON.stringify(isEdited ? draft : null);
    const lines = area.value.split("\n");
    copy.replaceChildren(...lines.map((it) => Object.assign(document.createElement("span"), { textContent: it })));
    discard.toggleAttribute("disabled", !isEdited);
    [replay, apply].forEach((it) => it.toggleAttribute("disabled", true));
    replayed.hidden = true;
    await sleep(TYPING_MS);
    try {
      const body = { text: area.value };
      verdict.replaceChildren(await parse(await ask("/policy/check", { method: "POST", body, signal })));
    } catch (error) {
      if (!signal.aborted) verdict.textContent = messageOf(error);
      return;
    }
    const fault = verdict.querySelector(".fault");
    const line = copy.children[Math.min(Number(fault?.getAttribute("data-line")), lines.length) - 1];
    line?.setAttribute("data-fault", fault?.getAttribute("data-message") ?? "");
    area.ariaInvalid = String(fault !== null);
    replay.toggleAttribute("disabled", fault !== null);
    apply.toggleAttribute("disabled", fault !== null || !isEdited);
  }

  replay.onclick = async () => {
    replaying.abort();
    const { signal } = (replaying = new AbortController());
    const body = { compare: area.value, since: past.value };
    Object.assign(replayed, { hidden: false, textContent: "Replaying…" });
    try {
      replayed.replaceChildren(await parse(await ask("/policy/replay", { method: "POST", body, signal })));
      replayed.scrollIntoView({ block: "nearest" });
    } catch (error) {
      if (!signal.aborted) replayed.textContent = `It cannot be replayed: ${messageOf(error)}`;
    }
  };
  find("#overrule", editor).onclick = () => {
    draft.replaces = revision;
    check();
  };
  discard.onclick = () => {
    area.value = area.defaultValue;
    check();
  };
  apply.onclick = () =>
    act("Put this policy in force now?", async () => {
      await ask("/v1/policy", { method: "PUT", body: draft });
      sessionStorage.removeItem("draft");
      return "The policy is in force.";
    });
  area.oninput = check;
  area.value = draft.text;
  check();
}

/**
 * @param {string | undefined} question
 * @param {() => Promise<string>} action Gives what to say of it.
 */
async function act(question, action) {
  if (question && !confirm(question)) return;
  notify(await action().catch(messageOf));
  if (localStorage.token) show(true);
}

/**
 * @param {string} address
 * @param {string} name
 */
async function download(address, name) {
  const href = URL.createObjectURL(await (await ask(address)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
  return "";
}

/** @param {string} address */
async function control(address) {
  const { changed } = await (await ask(address, { method: "POST" })).json();
  return changed > 0 ? "" : "That changed nothing: it was already so.";
}

document.addEventListener("click", (event) => {
  const target = event.target instanceof Element ? event.target.closest("a[href^='/'], button") : null;
  if (!(target instanceof HTMLElement) || !localStorage.token) return;
  const { post, confirm: question, download: file, name = "" } = target.dataset;
  if (post) act(question, () => control(post));
  if (file) act(undefined, () => download(file, name));
  if (target instanceof HTMLAnchorElement && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(target.href);
  }
});

let typing = 0;
for (const kind of ["input", "submit"]) {
  page.addEventListener(kind, (event) => {
    const form = event.target instanceof Element ? event.target.closest("form") : null;
    if (!form) return;
    event.preventDefault();
    clearTimeout(typing);
    typing = setTimeout(() => {
      if (!form.isConnected) return;
      const stated = [...new FormData(form)].map(([name, value]) => [name, String(value)]).filter((it) => it[1]);
      history.replaceState(null, "", `${form.action}?${new URLSearchParams(stated)}`);
      notify("");
      show(true);
    }, TYPING_MS);
  });
}

document.addEventListener("keydown", (event) => {
  const search = page.querySelector("#search");
  if (event.key !== "/" || !(search instanceof HTMLElement) || document.activeElement?.closest("form")) return;
  event.preventDefault();
  search.focus();
});

function signOut() {
  localStorage.removeItem("token");
  visit.abort();
  page.replaceChildren();
  tendWidgets();
  setStale("");
  document.title = "Sign in · Apportion";
  document.body.classList.add("signed-out");
  find("#sign-in").hidden = false;
}

async function start() {
  const code = location.hash.slice(1);
  if (code.startsWith("apportion_")) {
    history.replaceState(null, "", location.pathname + location.search);
    try {
      localStorage.token = (await (await ask("/sign-in", { method: "POST", token: code })).json()).token;
      notify("");
    } catch (error) {
      if (!localStorage.token) notify(messageOf(error));
    }
  }
  if (!localStorage.token) return signOut();
  document.body.classList.remove("signed-out");
  find("#sign-in").hidden = true;
  show(false);
  const me = await ask("/v1/me").then((it) => it.json(), () => ({}));
  find("#user").textContent = me.read_only ? "read-only" : (me.user ?? "");
  find("#sign-out").onclick = async () => {
    // Whether or not the server can be told, this browser forgets the token.
    await ask(`/v1/tokens/${me.token}`, { method: "DELETE" }).catch(() => {});
    signOut();
  };
}

const { style } = document.documentElement;
style.colorScheme = localStorage.theme ?? "";
find("#theme").onclick = () => {
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = localStorage.theme = isDark ? "light" : "dark";
};
find(".skip").onclick = (event) => {
  event.preventDefault();
  page.focus();
};
addEventListener("popstate", start);
addEventListener("storage", ({ key }) => key === "token" && start());
start();

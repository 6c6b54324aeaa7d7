/* global document, EventSource, fetch, FormData, location, setTimeout, TextDecoder, URLSearchParams */
// Whatever comes from a user or an actor is set as textContent, never as markup.

const MAX_UPLOAD_BYTES = 100_000;
const $ = (id) => document.getElementById(id);

function complain(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

async function api(path, options) {
  const reply = await fetch(`api/${path}`, options);
  if (reply.ok) return reply.json();
  const { detail } = await reply.json().catch(() => ({ detail: reply.statusText }));
  throw new Error(Array.isArray(detail) ? detail.map((it) => `${it.loc.at(-1)}: ${it.msg}`).join("; ") : detail);
}

async function readText(file) {
  if (file.size > MAX_UPLOAD_BYTES) throw new Error(`${file.name} is too long for a picture book.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${file.name} is not text in UTF-8 or UTF-16.`);
  }
}

/** Makes a handler that shows its failure. */
const reporting = (action) => (event) => {
  event?.preventDefault();
  complain("");
  return action().catch((error) => complain(error.message));
};

async function showForm() {
  const form = $("order");
  const { title, credit, text } = form.elements;
  text.value = await (await fetch("tale.txt")).text();
  $("upload").onchange = reporting(async () => {
    const [file] = $("upload").files;
    if (!file) return;
    text.value = await readText(file);
    title.value = file.name.replace(/\.\w+$/, "");
    credit.value = "";
  });
  form.onsubmit = reporting(async () => {
    const body = JSON.stringify(Object.fromEntries(new FormData(form)));
    const headers = { "content-type": "application/json" };
    form.inert = true;
    const book = await api("books", { method: "POST", headers, body }).finally(() => (form.inert = false));
    location.search = `book=${book.name}`;
  });
  form.hidden = false;
}

function showPicture(image, url, triesLeft = 5) {
  // The actor may be on its way back from a crash.
  image.onerror = () => triesLeft && setTimeout(showPicture, 1000, image, url, triesLeft - 1);
  image.src = url;
}

function showBook(name) {
  const url = `api/books/${encodeURIComponent(name)}`;
  // When its connection breaks, it makes another and sends Last-Event-ID. Nothing here has to.
  const stream = new EventSource(`${url}/events`);

  // Each updates the page, and returns its line for the log.
  const steps = {
    started({ title }) {
      $("title").textContent = document.title = title;
      return "Started from the golden snapshot";
    },
    adapted: ({ words }) => `Adapted the story: ${words} words`,
    planned({ pages }) {
      $("pages").replaceChildren(...Array.from({ length: pages }, () => $("page").content.cloneNode(true)));
      Object.assign($("progress"), { max: pages + 1, value: 0 });
      return `Planned ${pages} ${pages === 1 ? "page" : "pages"}`;
    },
    illustrated({ page, text }) {
      const [image, caption] = $("pages").children[page - 1].children;
      showPicture(image, `${url}/pictures/${page}`);
      caption.textContent = text;
      $("progress").value = page;
      return `Illustrated page ${page}`;
    },
    resumed: () => "Crashed, and resumed from its checkpoint",
    done({ unprintable }) {
      stream.close();
      $("progress").value = $("progress").max;
      Object.assign($("download"), { href: `${url}/pdf`, download: `${document.title}.pdf`, hidden: false });
      if (unprintable) complain(`The PDF's font lacks these characters: ${unprintable}`);
      return "Laid out the book";
    },
    failed({ reason }) {
      stream.close();
      $("progress").hidden = true;
      complain(reason);
      return "Failed";
    },
  };
  for (const [type, step] of Object.entries(steps)) {
    stream.addEventListener(type, ({ data, lastEventId }) => {
      const line = { value: lastEventId, className: type, textContent: step(JSON.parse(data)) };
      $("log").append(Object.assign(document.createElement("li"), line));
    });
  }
  stream.addEventListener("replica", ({ data }) => ($("replica").textContent = JSON.parse(data)));
  stream.onerror = () => {
    const gaveUp = stream.readyState === EventSource.CLOSED;
    $("replica").textContent = gaveUp ? "none" : "reconnecting…";
    if (gaveUp) complain("There is no such book, or no replica is left. Reload to try again.");
  };
  $("actor").textContent = name;
  $("book").hidden = false;
}

await reporting(async () => {
  $("made-by").textContent = (await api("about")).made_by;
  const name = new URLSearchParams(location.search).get("book");
  await (name ? showBook(name) : showForm());
})();

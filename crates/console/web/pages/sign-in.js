// The only page that needs no session.

import { beginSession } from "../lib/api.js";
import { field, form, input } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { brand } from "./frame.js";

/** @type {(problem: string, done: () => void) => HTMLElement} */
export function signInPage(problem, done) {
  const token = input({ type: "password", required: true });
  const submit = async () => {
    const text = token.value.trim();
    if (!/^[!-~]+$/.test(text)) throw new Error("a token has no spaces, and only ASCII characters");
    await beginSession("sign-in", text);
    done();
  };
  const advice = h(
    "p",
    {},
    "Run ",
    h("code", {}, "hibernal console"),
    " for a link that signs you in, or paste a token.",
  );
  const fields = form([field("Token", token)], [h("button", "primary", "Sign in")], submit, problem);
  return h("main", "sign-in", h("section", "card", brand(), advice, fields));
}

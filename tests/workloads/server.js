// The `node` test image: a counter in memory, like examples/counter/agent.py.
const fs = require("node:fs");
const http = require("node:http");

const NAME_FILE = "/run/ate/name";
let count = 0;

const routes = {
  "/readyz": () => ({ ready: true }),
  "/": () => ({
    count: ++count,
    actor: fs.existsSync(NAME_FILE) ? fs.readFileSync(NAME_FILE, "utf8").trim() : null,
  }),
};

http
  .createServer((request, response) => {
    const route = routes[request.url.split("?")[0]];
    response.statusCode = route ? 200 : 404;
    response.setHeader("content-type", "application/json");
    response.end(JSON.stringify(route ? route() : { error: "not found" }));
  })
  .listen(80);

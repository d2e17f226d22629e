const { createHmac, timingSafeEqual } = require("node:crypto");
const { createServer } = require("node:http");
const { buffer } = require("node:stream/consumers");

createServer(async (request, response) => {
  const body = await buffer(request).catch(() => "");
  const digest = createHmac("sha256", process.env.WEBHOOK_SECRET).update(body).digest("hex");
  const expected = Buffer.from(`sha256=${digest}`);
  const given = Buffer.from(request.headers["x-lumenqraph-signature"] ?? "");
  const genuine = given.length === expected.length && timingSafeEqual(given, expected);
  if (genuine) console.log(body.toString());
  response.writeHead(genuine ? 204 : 401).end();
}).listen(process.env.PORT, "127.0.0.1");

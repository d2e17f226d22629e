// A Graphile Worker that sends the relay's own signed request.
// `migrate DATABASE` makes its schema. `run DATABASE URL CONCURRENCY LOCAL_QUEUE` works.

import { createHmac, createSecretKey, randomBytes } from "node:crypto";
import { Logger, run, runMigrations } from "graphile-worker";
import { Client } from "undici";

const [command, connectionString, address, concurrency, localQueue] = process.argv.slice(2);
const url = address && new URL(address);
const key = createSecretKey(randomBytes(32));
// undici's own Pool searches all its connections for a free one, on every request.
const idleClients = [];
// By default it logs a line for every job.
const logger = new Logger(() => (level, message) => {
  if (level === "error") console.error(message);
});

async function webhook(data, { job }) {
  const id = job.id.padStart(36, "0");
  const now = String(Math.floor(Date.now() / 1000));
  const body = JSON.stringify({ id, type: "order.paid", timestamp: job.created_at, data });
  const signature = createHmac("sha256", key).update(`${id}.${now}.${body}`).digest("base64");
  const headers = {
    "Content-Type": "application/json",
    "User-Agent": "peer/1.0",
    "webhook-id": id,
    "webhook-timestamp": now,
    "webhook-signature": `v1,${signature}`,
    "webhook-attempt": "1",
  };
  const client =
    idleClients.pop() ?? new Client(url.origin, { connectTimeout: 5000, headersTimeout: 10_000 });
  try {
    const response = await client.request({ method: "POST", path: url.pathname, headers, body });
    await response.body.dump();
    if (response.statusCode >= 300) throw new Error(`HTTP ${response.statusCode}`);
  } finally {
    idleClients.push(client);
  }
}

if (command === "migrate") {
  await runMigrations({ connectionString, logger });
} else {
  const worker = {
    connectionString,
    concurrentJobs: Number(concurrency),
    localQueue: { size: Number(localQueue) },
    completeJobBatchDelay: 50,
    failJobBatchDelay: 50,
  };
  const runner = await run({ taskList: { webhook }, crontab: "", logger, preset: { worker } });
  await runner.promise;
}

// Streams an answer from a running `instep serve`, with a client built from the .proto files.

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const target = process.argv[2] ?? "127.0.0.1:50051";
const definition = protoLoader.loadSync("instep/v1/inference.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto/instep_proto", import.meta.url))],
  defaults: true,
  longs: String, // A seed has 64 bits, which a JavaScript number cannot hold.
});
const { InferenceService } = grpc.loadPackageDefinition(definition).instep.v1;
const client = new InferenceService(target, grpc.credentials.createInsecure());

const stream = client.streamChat({
  messages: [{ role: "user", content: "Why is the sky blue?" }],
  options: { maxTokens: 48, seed: "7" },
});
try {
  for await (const piece of stream) {
    for (const choice of piece.choices) process.stdout.write(choice.text);
  }
  process.stdout.write("\n");
} catch (error) {
  console.error(`${grpc.status[error.code]}: ${error.details}`);
  process.exitCode = 1;
} finally {
  client.close();
}

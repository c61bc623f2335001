"""A program that speaks just enough of a server's API for the benchmark to drive it."""

import argparse
import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--slow-prompt", type=int, help="prompts of this length take a second")
parser.add_argument("--first-token", type=int, default=0)
parser.add_argument("--longest-answer", type=int, default=1000)
flags = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send("")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.send(json.dumps({"tokens": [flags.first_token, *body["text"].encode()]}))
            return
        if len(body["prompt"]) == flags.slow_prompt:
            time.sleep(1)
        usage = {
            "prompt_tokens": len(body["prompt"]),
            "completion_tokens": min(body["max_tokens"], flags.longest_answer),
        }
        self.send(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n")

    def send(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


ThreadingHTTPServer(("127.0.0.1", flags.port), Handler).serve_forever()

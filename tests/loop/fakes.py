"""A server that does as a test says, and models that write what a test says."""

import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import torch

from tests.tiny import tiny_model

KEY = "sk-not-a-real-key"
DROPPED = (None, None)  # the connection is closed with no answer


def answer(body, most=99, **message):
    question = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    texts = [f"{question} {body['seed']} {at}" for at in range(min(body["n"], most))]
    forms = [{"message": {"content": text, **message}} if "messages" in body else {"text": text} for text in texts]
    return 200, {"choices": [form | {"finish_reason": "length" if at else "stop"} for at, form in enumerate(forms)]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        self.server.headers = str(self.headers)
        status, found = self.server.script.pop(0) if self.server.script else self.server.respond(body)
        if status is None:
            return
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(b"" if found is None else json.dumps(found).encode())

    def log_message(self, *_):
        pass


def says(content, reason="stop", **fields):
    return 200, {"choices": [{"message": {"role": "assistant", "content": content, **fields}, "finish_reason": reason}]}


def chain_model(tokenizer, tokens):
    """A Llama that follows each of these tokens with the next, and any other with the first. They must all differ."""
    assert len(set(tokens)) == len(tokens)
    model = tiny_model(vocab_size=len(tokenizer), hidden_size=64, tie_word_embeddings=False)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embedding = model.get_input_embeddings().weight
        embedding[:, 0] = 1
        for place, token in enumerate(tokens):
            embedding[token] = torch.eye(64)[place + 1]
            model.lm_head.weight[token, place] = 10
    return model

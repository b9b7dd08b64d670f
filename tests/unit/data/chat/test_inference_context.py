"""Each trained span, with its context, is the prompt and the reply as inference has them."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from paddletrainer.data.chat import ChatTemplate
from paddletrainer.data.records import Record
from paddletrainer.data.tuning.supervised import SupervisedEncoder
from tests.unit.data.chat.styles import STYLES, WORDS, Reply, bpe_tokenizer, inference_prompt, trained_spans

TOOL = {"type": "function", "function": {"name": "weather", "description": "Sky", "parameters": {"type": "object"}}}


class Drawn:
    """A random conversation: as a row writes it, and as a server hands it to the template of one style."""

    def __init__(self, seed, style, turns):
        self.random, self.style = random.Random(seed), style
        self.written, self.served, self.expected, self.calls = [], [], [], 0
        self.variables = {"tools": [TOOL]} if style.takes_tools and self.random.random() < 0.5 else {}
        if self.random.random() < 0.5:
            self.add({"role": self.random.choice(["system", "developer"]), "content": self.text()}, role="system")
        for _ in range(turns):
            self.add({"role": "user", "content": self.text()})
            while style.most_calls and self.random.random() < 0.3:
                self.add_calls()
            self.add_reply(Reply(self.text(), self.idea()), {})

    def text(self):
        return " ".join(self.random.choices(WORDS, k=self.random.randint(1, 4)))

    def idea(self):
        return self.text() if self.random.random() < 0.4 else ""

    def add(self, message, **served):
        self.written.append(message)
        self.served.append(message | served)

    def add_calls(self):
        style = self.style
        given = [{"city": self.text()} for _ in range(self.random.randint(1, style.most_calls))]
        text = self.text() if style.takes_text_with_calls and self.random.random() < 0.5 else ""
        ids = [f"call{self.calls + index:05d}" for index in range(len(given))]
        self.calls += len(given)
        as_text = [json.dumps(arguments, ensure_ascii=False) for arguments in given]
        written = [{"name": "weather", "arguments": each} for each in self.random.choice([given, as_text])]
        served = [
            {"id": number, "function": {"name": "weather", "arguments": each}}
            for number, each in zip(ids, as_text if style.wants_text_arguments else given, strict=True)
        ]
        self.add_reply(Reply(text, self.idea(), tuple(("weather", each) for each in given)), {"tool_calls": served})
        if self.random.random() < 0.5:
            self.written[-1]["tool_calls"] = [{"id": f"call_long_{n}", "function": f} for n, f in enumerate(written)]
        else:
            self.written += [{"role": "tool_call", "content": json.dumps(function)} for function in written]
        if not style.takes_text_with_calls:
            self.served[-1]["content"] = None
        for number in ids:
            result = self.random.choice([self.text(), {"sky": self.text()}, [{"sky": 1}, 2]])
            is_kept = isinstance(result, str) or style.wants_result_objects
            served = result if is_kept else json.dumps(result, ensure_ascii=False)
            role = self.random.choice(["tool", "ipython", "observation", "tool_response"])
            self.add({"role": role, "content": result}, role="tool", content=served, tool_call_id=number)

    def add_reply(self, reply, served):
        message = {"role": "assistant", "content": reply.block + reply.text}
        if reply.idea and self.random.random() < 0.5:
            message |= {"content": reply.text, "reasoning_content": reply.idea}
        if self.expected and self.random.random() < 0.15:
            message |= self.random.choice([{"loss": False}, {"weight": 0}, {"loss_weight": 0}])
        else:
            prompt = inference_prompt(self.style.template, self.served, **self.variables)
            self.expected.append((prompt, self.style.expected(reply)))
        self.add(message, **served)


def encode(tokenizer, row, max_length=10**6):
    return SupervisedEncoder(tokenizer, len(tokenizer), max_length, max_length).encode(Record(row, Path("a"), 1))


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("name", STYLES)
@pytest.mark.slow
def test_every_reply_is_trained_behind_its_inference_prompt(name, kind):
    tokenizer = bpe_tokenizer(STYLES[name].template, kind)
    encoder = SupervisedEncoder(tokenizer, len(tokenizer), 10**6, 10**6)
    for seed in range(40):
        drawn = Drawn(seed, STYLES[name], turns=14 if seed % 10 == 0 else 1 + seed % 3)
        example = encoder.encode(Record({"messages": drawn.written, **drawn.variables}, Path("a"), seed))
        spans = trained_spans(example)
        assert [tokenizer.decode(target) for _, target in spans] == [target for _, target in drawn.expected], seed
        prompts = [tokenizer.encode(prompt, add_special_tokens=False) for prompt, _ in drawn.expected]
        assert [context for context, _ in spans] == prompts, seed
        breaks = [
            after[: len(before) + len(target)] != before + target for (before, target), (after, _) in pairwise(spans)
        ]
        assert len(example.samples) == 1 + sum(breaks), seed
        assert set(example.stop_ids) == {target[-1] for _, target in spans}


def long_chat(turns):
    return {"src": [f"the {turn}" for turn in range(turns)], "tgt": [f"is {turn}" for turn in range(turns)]}


@pytest.mark.parametrize("name", STYLES)
def test_the_work_for_a_conversation_grows_in_proportion_to_its_turns(name, monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *args, **kw: rendered.append(len(args[1])) or render(*args, **kw)
    )

    def messages_rendered(turns):
        rendered.clear()
        encode(bpe_tokenizer(STYLES[name].template), long_chat(turns) | {"system": "rain"})
        return sum(rendered)

    assert messages_rendered(120) < 4.5 * messages_rendered(30)


def test_a_template_that_looks_far_back_is_rendered_whole():
    template = (
        "{% for m in messages %}<open>{{ loop.index }} {{ m.role }}\n{{ m.content }}<close>{% endfor %}"
        "{% if add_generation_prompt %}<open>{{ messages | length + 1 }} assistant\n{% endif %}"
    )
    tokenizer = bpe_tokenizer(template)
    contexts = [tokenizer.decode(context) for context, _ in trained_spans(encode(tokenizer, long_chat(12)))]
    assert [context.rpartition("<open>")[2] for context in contexts] == [f"{n} assistant\n" for n in range(2, 26, 2)]

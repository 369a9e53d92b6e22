"""Makes a served model say what a test wants, as far as a grammar lets it."""

import json

from tensorrt_llm.serve import conversations


def follow_script(monkeypatch, tokenizer, script):
    """`script` is the reply, or makes it from the prompt's text. Returns the prompts as they come."""
    real, prompts = conversations.sampling_params, []

    def params(*arguments, **own):
        said = []

        def dictate(_, logits, history, *__):
            if not said:
                prompts.append(prompt := tokenizer.decode(history[0]))
                reply = script(prompt) if callable(script) else script
                said.extend([len(history[0]), tokenizer.encode(reply + tokenizer.eos_token, add_special_tokens=False)])
            logits[..., said[1][min(len(history[0]) - said[0], len(said[1]) - 1)]] += 100

        return real(*arguments, **own, logits_processor=dictate)

    monkeypatch.setattr(conversations, "sampling_params", params)
    return prompts


def hermes_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

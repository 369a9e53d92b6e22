"""The page at /, in headless Chromium."""

import re
import shutil

import pytest

from tensorrt_llm import LLM, KvCacheConfig
from tests.support.browser import ask, browser, text_of
from tests.support.scripts import follow_script
from tests.support.server import thread_server, wait_until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> <b>a</b> &amp; é'


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="it needs chromium and chromedriver on the PATH")
def test_a_chat_about_a_document(tiny_chat, monkeypatch):
    llm = LLM(tiny_chat, kv_cache_config=KvCacheConfig(dtype="nvfp4"))
    prompts = follow_script(monkeypatch, llm.tokenizer, f"<think><i>Hm</i></think>{MARKUP}")
    with thread_server(llm, api_key="secret", served_model_name="<u>tiny</u>") as server, browser(server.url) as page:
        wait_until(lambda: "API key" in text_of(page, "#error")[0])
        page.find_element("id", "key").send_keys("secret\n")
        wait_until(lambda: text_of(page, "#model") == ["<u>tiny</u>"])
        first, second = ask(page, "One?", document="A tide table. " * 20), ask(page, MARKUP)
        assert text_of(page, ".text") == ["One?", MARKUP, MARKUP, MARKUP]
        assert text_of(page, ".reasoning div") == ["<i>Hm</i>"] * 2
        assert (page.title, text_of(page, "img, b, i, u, #log script")) == ("trtllm-serve", [])
        assert re.match(r"<\|start\|>user:(A tide table.\s+){20}One\?<\|end\|><\|start\|>assistant:<img", prompts[1])
        pattern = r"(\d+) of \d+ prompt tokens reused · .* tokens/s · (\d+) kB in nvfp4, (\d+) kB in BF16"
        (none, *_), (reused, ours, bf16) = (map(int, re.fullmatch(pattern, x).groups()) for x in (first, second))
        assert (none, reused >= 256, ours / bf16) == (0, True, pytest.approx(4.5 / 16, abs=0.01))

        page.find_element("id", "clear").click()
        assert ask(page, "Kept?", document="a" * 3000) is None
        assert "max_seq_len" in text_of(page, "#error")[0]
        assert (page.find_element("id", "question").get_property("value"), text_of(page, ".text")) == ("Kept?", [])
        loaded = page.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
        assert {each.startswith(server.url) for each in loaded} == {True}

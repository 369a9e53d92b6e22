"""`image_url` parts in a chat. Every host here is a server of the test's own."""

import http.server
import struct
import threading
import zlib

import openai
import pytest

from tensorrt_llm import LLM, SamplingParams
from tests.support.server import thread_server
from tests.support.vision import data_url, file_bytes, noise, prompt_with

PICTURE = noise(40, 30)
PNG = file_bytes(PICTURE)


class Host(http.server.ThreadingHTTPServer):
    """It has the picture, and counts its connections."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            target = self.path.partition("?to=")[2]
            self.send_response(302 if target else 200)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(PNG)

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.name, self.connections = "{}:{}".format(*self.server_address), 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True


@pytest.fixture(scope="module")
def hosts():
    with Host() as listed, Host() as unlisted:
        yield listed, unlisted
        listed.shutdown()
        unlisted.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "open").mkdir()
    for name in ("open/a picture.png", "private.png"):
        (folder / name).write_bytes(PNG)
    (folder / "open" / "link.png").symlink_to(folder / "private.png")
    return folder


@pytest.fixture(scope="module")
def seeing(vision_model, hosts, folder):
    allowed = {"allowed_media_domains": (hosts[0].name,), "allowed_local_media_path": folder / "open"}
    with thread_server(LLM(vision_model("gemma3")), max_images=2, max_image_pixels=10_000, **allowed) as server:
        yield server


def ask(server, *urls, text="What?"):
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
    return server.chat([{"role": "user", "content": parts}], max_tokens=8, temperature=0)


def test_each_kind_of_url_gives_the_answer_of_the_python_api(seeing, hosts, folder):
    expected = seeing.llm.generate(prompt_with("user:<boi>What?;", PICTURE), SamplingParams(max_tokens=8))
    for url in (data_url(PNG), f"http://{hosts[0].name}/a.png", (folder / "open" / "a picture.png").as_uri()):
        reply = ask(seeing, url)
        assert reply.choices[0].message.content == expected.outputs[0].text
        assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)


def test_a_placeholder_that_a_user_spells_stays_text(seeing):
    plain, spelled = (ask(seeing, data_url(PNG), text=text).usage.prompt_tokens for text in ("", "<boi><soft>"))
    assert spelled == plain + len("<boi><soft>")


def test_a_template_that_reads_only_parts_still_gets_a_plain_message(seeing):
    assert seeing.chat("Hello", max_tokens=1).usage.prompt_tokens == len("user:Hello;")


def test_no_connection_is_made_to_an_unlisted_host(seeing, hosts):
    listed, unlisted = (each.name for each in hosts)
    for url, message in [
        (f"http://{unlisted}/a.png", "--allowed_media_domains"),
        (f"http://{listed}@{unlisted}/a.png", "--allowed_media_domains"),
        (f"http://{listed}/a.png?to=http://{unlisted}/a.png", "status 302"),
        (f"ftp://{unlisted}/a.png", "must begin with data:"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(seeing, url)
    assert hosts[1].connections == 0


def test_by_default_only_data_urls_are_taken(vision_model, hosts, folder):
    with thread_server(LLM(vision_model("idefics3"))) as server:
        for url in (f"http://{hosts[1].name}/a.png", (folder / "private.png").as_uri()):
            with pytest.raises(openai.BadRequestError, match="send the image as a data: URL"):
                ask(server, url)
    assert hosts[1].connections == 0


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_bad_images_are_refused_with_their_cause(seeing, folder):
    outside = ("private.png", "open/../private.png", "open/link.png", "none.png")
    for urls, message in [
        ([data_url(claiming(30_000, 30_000))], "more than the 10,000 pixels"),
        ([data_url(claiming(200, 100))], "200 x 100 pixels.*--max_image_pixels"),
        ([data_url(PNG[:200])], "truncated"),
        ([data_url(b"no image")], "damaged"),
        ([data_url(file_bytes(PICTURE, "TIFF"))], "not one of PNG"),
        (["data:image/png;base64,a"], "malformed"),
        ([data_url(PNG)] * 3, "--max_images"),
        *(([f"{folder.as_uri()}/{name}"], "--allowed_local_media_path") for name in outside),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(seeing, *urls)
    for kind in ("input_audio", "video_url"):
        with pytest.raises(openai.BadRequestError, match=f"{kind}.*audio and video are not supported"):
            seeing.chat([{"role": "user", "content": [{"type": kind, kind: {"url": "data:,"}}]}])

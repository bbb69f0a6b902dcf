"""Runs issuer.mjs, and plays its users."""

import base64
import hmac
import html
import json
import re
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

from processes import Process, run

AUDIENCE = "urn:geminga:tests"


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Provider:
    def __init__(self, port: int, seconds: int, kid: str) -> None:
        self.url = f"http://127.0.0.1:{port}"
        script = str(Path(__file__).parent / "issuer.mjs")
        self.process = Process(f"issuer-{port}", "node", script, self.url, str(seconds))
        self.publish(kid)

    def publish(self, *kids: str) -> None:
        """The first key signs from now on."""
        times = len(self.process.said["ready"]) + 1
        self.process.tell(" ".join(kids))
        self.process.await_word("ready", times)

    def key_fetches(self) -> int:
        return len(self.process.said["keys"])

    def expiries(self, client: str) -> list[int]:
        """Those of all the tokens that a client has been given."""
        return [int(line.split()[-1]) for line in self.process.said["token"] if line.startswith(f"{client} ")]

    def token(self, client: str, audience: str = AUDIENCE) -> str:
        form = {"grant_type": "client_credentials", "audience": audience}
        form |= {"client_id": client, "client_secret": f"secret of {client}"}
        with urllib.request.urlopen(f"{self.url}/token", urllib.parse.urlencode(form).encode()) as answer:
            return str(json.load(answer)["access_token"])

    def imitate(self, kid: str, *, alg: str = "RS256", key: str = "", lasts: int = 600) -> str:
        """A token of the client "sdk" such as the provider would not give. `key` signs, if not the one named."""
        now, file = int(time.time()), f"{key or kid}.pem"
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "sdk", "groups": ["apps"]}
        parts = {"alg": alg, "kid": kid, "typ": "at+jwt"}, {**claims, "iat": now - 60, "exp": now + lasts}
        text, signature = ".".join(encode(json.dumps(part).encode()) for part in parts), b""
        if alg == "HS256":
            public = run("openssl", "pkey", "-pubout", "-in", file) + "\n"
            signature = hmac.digest(public.encode(), text.encode(), "sha256")
        elif alg != "none":
            signature = subprocess.check_output(
                ["openssl", "dgst", f"-sha{alg[2:]}", "-sign", file], input=text.encode()
            )
        return f"{text}.{encode(signature)}"


def answer_device_pages(address: str, code: str, user: str, *, agrees: bool = True) -> None:
    """Opens the address, and submits each form as a person would, until a page has none."""
    browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
    page = browser.open(address).read().decode()
    while form := re.search(r'<form[^>]* action="([^"]+)".*?</form>', page, re.DOTALL):
        fields = {"user_code": code, "login": user, "password": "any"}
        fields |= re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form[0])
        is_refusing = "confirm" in fields and not agrees
        if is_refusing:
            fields["abort"] = "yes"
        page = browser.open(html.unescape(form[1]), urllib.parse.urlencode(fields).encode()).read().decode()
        if is_refusing:
            return
    assert "Sign-in Success" in page

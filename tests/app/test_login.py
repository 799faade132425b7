"""With MONAI Label's login, the pages ask for it and keep to its roles. A mock stands for Keycloak."""

import json
from urllib.parse import parse_qs

import jwt
import pytest
import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from playwright.sync_api import expect

from benchmarks.server import copy_app, serving
from tests.support.browser import DEADLINE_MS, chromium, open_page
from tests.support.helpers import blobs, save_nifti
from tests.support.loopback import answering

pytestmark = pytest.mark.slow
expect.set_options(timeout=DEADLINE_MS)


def token(key):
    claims = {"preferred_username": "reader", "realm_access": {"roles": ["monailabel-user"]}}
    return jwt.encode(claims, key, algorithm="RS256")


def test_the_pages_ask_for_the_login_and_keep_to_its_roles(tmp_path, monkeypatch):
    key, other_key = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    pem = key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)

    def keycloak(body):
        if not body:
            return json.dumps({"public_key": "".join(pem.decode().split("\n")[1:-2]), "token_endpoint": realm}).encode()
        if parse_qs(body)["password"] == ["right"]:
            return json.dumps({"access_token": token(key), "token_type": "Bearer"}).encode()

    save_nifti(tmp_path / "studies" / "patient.nii", blobs((8, 8, 8)))
    with answering(keycloak, "application/json") as realm:
        monkeypatch.setenv("MONAI_LABEL_AUTH_ENABLE", "true")
        monkeypatch.setenv("MONAI_LABEL_AUTH_REALM_URI", realm)
        conf = {"models": "m", "labels": "liver", "cache_dir": tmp_path / "cache"}
        with serving(copy_app(tmp_path / "app"), tmp_path / "studies", conf) as server, chromium() as browser:
            for headers in ({}, {"Authorization": f"Bearer {token(other_key)}"}):
                assert requests.get(f"{server.url}/status/scans", headers=headers).status_code == 401
            (page := open_page(browser)).goto(server.url)
            for password, outcome in [("wrong", "That login was refused"), ("right", "patient")]:
                page.get_by_label("User").fill("reader")
                page.get_by_label("Password").fill(password)
                page.keyboard.press("Enter")
                expect(page.get_by_text(outcome)).to_be_visible()
            page.get_by_role("button", name="Train m").click()
            expect(page.get_by_role("alert")).to_contain_text('Role "monailabel-admin" is required')
            page.get_by_role("link", name="patient").click()
            expect(page.locator("#axial .caption")).to_contain_text("of 8")
            assert page.script_errors == []

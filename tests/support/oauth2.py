"""A token server on Authlib."""

import secrets
import threading
import time

from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import ClientMixin, grants
from flask import Flask, request
from werkzeug.serving import make_server

SECRET = "hush-client+secret"


class Client(ClientMixin):
    def __init__(self, method):
        self._method = method

    def get_client_id(self):
        return "shop"

    def get_allowed_scope(self, scope):
        return scope or ""

    def check_client_secret(self, given):
        return given == SECRET

    def check_endpoint_auth_method(self, method, endpoint):
        return method == self._method

    def check_grant_type(self, grant_type):
        return grant_type == "client_credentials"


class Grant(grants.ClientCredentialsGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = ("client_secret_basic", "client_secret_post")


class TokenServer:
    """`trouble`, if set, is called in place of issuing a token."""

    def __init__(self):
        self.method, self.lifetime, self.trouble = "client_secret_basic", 3600, None
        self.valid_until, self.forms = {}, []
        app = Flask(__name__)
        app.config["OAUTH2_ACCESS_TOKEN_GENERATOR"] = lambda **_: f"hush-{secrets.token_hex(8)}"
        authority = AuthorizationServer(app, lambda _: Client(self.method), self._save)
        authority.register_grant(Grant)

        @app.post("/token")
        def issue():
            self.forms.append(request.form.to_dict())
            return self.trouble() if self.trouble else authority.create_token_response()

        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        url = f"http://127.0.0.1:{self._server.port}/token"
        self.client = {"token_url": url, "client_id": "shop", "client_secret": SECRET}

    def _save(self, token, _):
        token["expires_in"] = self.lifetime
        self.valid_until[token["access_token"]] = time.monotonic() + self.lifetime

    def judge(self, received):
        """As an endpoint would answer."""
        token = received.headers.get("Authorization", "").removeprefix("Bearer ")
        return 200 if self.valid_until.get(token, 0) > time.monotonic() else 401

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

"""Restrictions on Gradio's server: allowed hosts and routes, no URL fetching, and a content security policy."""

import json
from contextlib import suppress
from typing import Any

from fastapi import Depends, HTTPException, Request
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

# Blocks the fonts and the script that Gradio's page requests from other origins.
CONTENT_SECURITY_POLICY = b"default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"
# The routes that the page uses. Gradio's others fetch URLs, run FFmpeg, or store runs at Hugging Face.
ALLOWED_ROUTE_PREFIXES = ("run/", "file=", "upload", "info", "heartbeat/", "app_id", "startup-events")


def build_app_kwargs(allowed_hosts: list[str]) -> dict[str, Any]:
    """Return the FastAPI arguments that apply these restrictions."""
    return {
        "middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts), Middleware(_add_policy_header)],
        "dependencies": [Depends(_validate_request)],
    }


async def _validate_request(request: Request) -> None:
    _, is_api, route = request.scope["path"].partition("/gradio_api/")
    if is_api and not route.startswith(ALLOWED_ROUTE_PREFIXES):
        raise HTTPException(403, "The demo does not offer this route.")
    _reject_url({"path": route})
    if route.startswith("run/"):  # Gradio downloads any JSON value that has the shape of a file, whatever its size.
        with suppress(ValueError):
            json.loads(await request.body(), object_hook=_reject_url)


def _reject_url(file: dict[str, Any]) -> None:
    if "://" in str(file.get("path")):
        raise HTTPException(403, "The demo does not fetch URLs.")


def _add_policy_header(app: Any) -> Any:
    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        async def send_with_policy(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"content-security-policy", CONTENT_SECURITY_POLICY),
                ]
            await send(message)

        await app(scope, receive, send_with_policy)

    return handle_request

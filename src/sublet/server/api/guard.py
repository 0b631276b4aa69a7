"""The door of the API. Before a request's body is read, it finds who is asking and whether to serve them."""

import asyncio
import os
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from sublet.model.clock import now_ms
from sublet.model.errors import Forbidden, NotLeader, SubletError, TooMany, Unauthenticated, Unavailable
from sublet.model.people import Bearer, Token, digest_of
from sublet.model.times import stamp
from sublet.net.addresses import Address
from sublet.net.callers import account_of, own_account, peer_uid
from sublet.net.listening import send_error
from sublet.net.relay import CALLER_HEADER, Route, relay
from sublet.protocol import wire
from sublet.protocol.administration import is_user_name
from sublet.protocol.errors import LEADER_HEADER
from sublet.server.api.context import Principal, Service, is_always_admin
from sublet.server.api.feeds import feed_secret
from sublet.server.api.monitoring import HEALTH_PATHS
from sublet.server.api.sessions import session_secret
from sublet.server.api.throttle import Throttle
from sublet.server.writer import Writer

FAILURES_PER_SECOND = 10
"""Of requests without a good token, from one address."""

_SERVED_BY_A_STANDBY = ("/v1/server", "/v1/server/stop", "/v1/metrics", wire.PATH)


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        limits = service.settings.limits
        self._callers = Throttle(limits.requests_per_second, limits.requests_at_once)
        self._strangers = Throttle(FAILURES_PER_SECOND, 0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] in HEALTH_PATHS:
            await self._app(scope, receive, send)
            return
        with ExitStack() as serving:
            try:
                writer = self._writer(scope)
                caller = scope["state"]["caller"] = await self._caller(scope, writer)
                if self._service.settings.server.is_shared and caller.bearer is Bearer.USER:
                    serving.enter_context(self._callers.serving(caller.name))
                elif caller.token and caller.bearer is Bearer.FEED:
                    # A link that has got out must not use up its maker's own share.
                    serving.enter_context(self._callers.serving(f"link {caller.token.id}"))
            except SubletError as error:
                await self._turn_away(error, scope, receive, send)
                return
            await self._app(scope, receive, send)

    def _writer(self, scope: Scope) -> Writer | None:
        try:
            return self._service.office.writer
        except Unavailable:
            if scope["path"] not in _SERVED_BY_A_STANDBY:
                raise
            return None

    async def _turn_away(self, error: SubletError, scope: Scope, receive: Receive, send: Send) -> None:
        service, headers = self._service, {}
        leader, is_local = service.office.other_leader, peer_uid(scope) is not None
        if isinstance(error, NotLeader) and leader and is_local and service.identity:
            secret = service.identity.server_secret(service.host)
            route = Route(leader, service.identity.fingerprint, secret, service.office.epoch_is_over)
            return await relay(route, scope, receive, send)
        if isinstance(error, Unauthenticated) and scope["type"] == "http":
            address = scope["client"][0] if scope.get("client") else str(peer_uid(scope))
            if not self._strangers.take(address):
                error = TooMany(f"More than {FAILURES_PER_SECOND} requests a second have no good token.")
        if isinstance(error, NotLeader) and leader:
            headers[LEADER_HEADER] = leader
        elif isinstance(error, TooMany):
            headers["Retry-After"] = "1"
        elif isinstance(error, Unauthenticated):
            headers["WWW-Authenticate"] = "Bearer"
        return await send_error(scope, send, error, headers)

    async def _caller(self, scope: Scope, writer: Writer | None) -> Principal:
        if key := feed_secret(HTTPConnection(scope)):
            return await self._calendar(key, writer)
        service, headers, uid = self._service, Headers(scope=scope), peer_uid(scope)
        is_near = uid is not None or Address(*(scope.get("client") or ("", 0))).is_loopback
        origin = service.host if is_near else None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if session := session_secret(HTTPConnection(scope)):
            scheme, secret = "bearer", session
        if uid is not None and not service.settings.server.is_shared:
            # Only its own account can open this socket, so a token that is meant for another pool is ignored.
            return Principal(own_account(), is_admin=True, origin=origin)
        if not scheme and uid is not None:
            name, runs_the_server = await account_of(uid), uid in (0, os.geteuid())
            return self._person(
                Principal(name, is_admin=runs_the_server, origin=origin), writer, is_trusted=True
            )
        if scheme.lower() != "bearer" or not secret.strip():
            raise Unauthenticated("This server needs a token in SUBLET_TOKEN. `sublet token add` makes one.")
        vouched = unquote(headers.get(CALLER_HEADER, ""))
        if service.identity and (host := service.identity.server_of(secret)):
            if not vouched:
                return Principal(host, Bearer.HOST)
            person = Principal(vouched, is_admin=is_always_admin(vouched), origin=host)
            return self._person(person, writer, is_trusted=True)
        token = await self._token(secret.strip(), writer)
        if token.bearer is Bearer.USER:
            is_admin = token.is_trusted and is_always_admin(token.name)
            person = Principal(token.name, is_admin=is_admin, origin=origin, token=token)
            return self._person(person, writer, is_trusted=token.is_trusted)
        return self._machine(token, vouched, writer)

    async def _calendar(self, secret: str, writer: Writer | None) -> Principal:
        token = await self._token(secret, writer, is_feed=True)
        return self._person(Principal(token.name, Bearer.FEED, token=token), writer, is_trusted=False)

    def _machine(self, token: Token, vouched: str, writer: Writer | None) -> Principal:
        """Whoever is root on a host could name anyone, so a host's word never makes an admin."""
        if not vouched or token.bearer is not Bearer.HOST:
            return Principal(token.name, token.bearer, token=token)
        if not token.is_trusted:
            raise Unauthenticated(f"On host {token.name} you need a token in SUBLET_TOKEN.")
        return self._person(Principal(vouched, origin=token.name, token=token), writer, is_trusted=False)

    async def _token(self, secret: str, writer: Writer | None, *, is_feed: bool = False) -> Token:
        digest, store = digest_of(secret), self._service.office.store
        token = writer.tokens.get(digest) if writer else await asyncio.to_thread(store.token, digest)
        if token is None or (token.bearer is Bearer.FEED) != is_feed:
            raise Unauthenticated("That token is not known here. It may have been revoked, or used already.")
        if not token.is_valid(now_ms()):
            raise Unauthenticated(f"That token expired at {stamp(token.expires_ms or 0)}. Get a new one.")
        return token

    def _person(self, caller: Principal, writer: Writer | None, *, is_trusted: bool) -> Principal:
        """Checks a caller against the roll of users. Only a trusted one gets the rights of an admin there."""
        if caller.is_admin or writer is None:
            return caller
        if not is_user_name(caller.name):
            raise Forbidden("Your account's name has characters that Sublet does not take.")
        user = writer.users.get(caller.name)
        is_kept_out = user.is_removed if user else self._service.settings.people.registered_only
        if is_kept_out:
            raise Forbidden(f"{caller.name} is not a user of this pool. An admin can use `sublet user add`.")
        return replace(caller, is_admin=is_trusted and user is not None and user.is_admin)

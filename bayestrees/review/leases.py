"""Expiring leases on waiting cases, so that no two reviewers get the same one."""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from bayestrees.review.cells import format_timestamp
from bayestrees.review.tables import REVIEW_ORDER, WAITING, Connections, decisions, leases

LEASE_DURATION = timedelta(minutes=15)
_SKIP_DURATION = timedelta(hours=12)
_IS_ACTIVE = ~leases.c.skipped


def lease_next_case(
    connections: Connections, holder: str, duration: timedelta = LEASE_DURATION
) -> str | None:
    """Return the key of `holder`'s current case, or else lease the next available one."""
    is_holder = leases.c.holder == holder
    unavailable = sa.select(leases.c.case).where(is_holder | _IS_ACTIVE)
    available = sa.select(decisions.c.case).where(WAITING, decisions.c.case.not_in(unavailable))
    with connections.transaction(write=True) as connection:
        connection.execute(leases.delete().where(leases.c.until < format_timestamp()))
        key = connection.scalar(sa.select(leases.c.case).where(is_holder, _IS_ACTIVE))
        if key is None or not _is_waiting(connection, key):
            key = connection.scalar(available.order_by(*REVIEW_ORDER).limit(1))
        _replace_lease(connection, holder, key, duration)
        return key


def acquire_lease(connections: Connections, holder: str, key: str) -> None:
    """Lease the case `key` to `holder`, unless another holder has it."""
    is_conflict = (leases.c.holder != holder) & _IS_ACTIVE & (leases.c.until >= format_timestamp())
    with connections.transaction(write=True) as connection:
        if not connection.scalar(sa.select(sa.exists().where(is_conflict, leases.c.case == key))):
            _replace_lease(connection, holder, key, LEASE_DURATION)


def renew_lease(connections: Connections, holder: str, key: str) -> None:
    update = leases.update().where(leases.c.holder == holder, leases.c.case == key, _IS_ACTIVE)
    connections.execute_write(update.values(until=_format_expiry(LEASE_DURATION)))


def skip_case(connections: Connections, holder: str, key: str) -> None:
    """Release the case to other holders, and exclude it for `holder`."""
    update = leases.update().where(leases.c.holder == holder, leases.c.case == key)
    connections.execute_write(update.values(skipped=True, until=_format_expiry(_SKIP_DURATION)))


def release_leases(connections: Connections, holder: str) -> None:
    """Delete `holder`'s lease and their record of skipped cases."""
    connections.execute_write(leases.delete().where(leases.c.holder == holder))


def _is_waiting(connection: sa.Connection, key: str) -> bool:
    query = sa.select(decisions.c.queued, decisions.c.verdict).where(decisions.c.case == key)
    return any(queued and not verdict for queued, verdict in connection.execute(query))


def _replace_lease(
    connection: sa.Connection, holder: str, key: str | None, duration: timedelta
) -> None:
    is_replaced = _IS_ACTIVE | (leases.c.case == key)
    connection.execute(leases.delete().where(leases.c.holder == holder, is_replaced))
    if key is not None:
        row = {"holder": holder, "case": key, "skipped": False, "until": _format_expiry(duration)}
        connection.execute(leases.insert(), row)


def _format_expiry(duration: timedelta) -> str:
    return format_timestamp(datetime.now(UTC) + duration)

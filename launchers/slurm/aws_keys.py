"""Names AWS keys that will expire, before jobs that would outlive them are queued."""

import logging
import os
from collections.abc import Sequence

from botocore.session import Session

from wamkit.launchers.slurm.chain import Chain

log = logging.getLogger(__name__)

TOKENS = ("aws_session_token", "aws_security_token")
# With one of these, botocore does not use the profile's own keys.
RENEWING = ("web_identity_token_file", "credential_source", "sso_session", "sso_start_url")


def warn_of_expiring_keys(chains: Sequence[Chain]) -> None:
    """Logs a warning if `chains` use S3 with temporary keys.

    It is no error, since the keys may well outlast the jobs, and they do not say when they end.
    """
    texts = [f"{chain.stages}{chain.settings.model_dump_json()}" for chain in chains]
    if any("s3://" in text for text in texts) and (origin := _session_token_origin()):
        log.warning(
            "The AWS keys in %s are temporary (they have a session token), and a job cannot renew them: it fails when "
            "they expire, and goes on from its last checkpoint when you run this command again. Use a profile with "
            "credential_process, SSO or a role, or long-lived keys (docs/slurm.md).",
            origin,
        )


def _session_token_origin() -> str | None:
    """Returns where a session token is set, if one is. Asking botocore for the keys could call AWS or prompt."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return next((name.upper() for name in TOKENS if os.environ.get(name.upper())), None)
    session = Session()
    profiles = session.full_config["profiles"]
    name = session.profile or "default"
    # A role renews only as long as the keys that assume it are good.
    for _ in profiles:
        name = profiles.get(name, {}).get("source_profile", name)
    profile = profiles.get(name, {})
    is_temporary = any(map(profile.get, TOKENS)) and not any(map(profile.get, RENEWING))
    return f"the profile {name}" if is_temporary else None

"""Test the expiry of challenges."""

import pytest

from edgeward.base.errors import InputError
from edgeward.config.settings import Settings
from edgeward.fleet.dispatch import sign_order
from edgeward.gateway.updates.keys import OrderSigner, generate_key_pair
from edgeward.gateway.updates.order_verifier import CHALLENGE_ROTATION_SECONDS, OrderVerifier
from edgeward.schemas.orders import RollbackAction


def test_order_expires_with_its_challenge_and_on_restart(tmp_path):
    settings = Settings(trusted_keys=(str(generate_key_pair(tmp_path / "key")),))
    verifier, restarted_verifier = OrderVerifier(settings), OrderVerifier(settings)
    timely_order, late_order = (
        sign_order(RollbackAction(), "default", verifier.issue_challenge(0), OrderSigner(tmp_path / "key"))
        for _ in range(2)
    )
    restarted_verifier.issue_challenge(0)
    verifier.issue_challenge(CHALLENGE_ROTATION_SECONDS)
    verifier.verify_order(timely_order)
    verifier.issue_challenge(2 * CHALLENGE_ROTATION_SECONDS)
    for current_verifier in (verifier, restarted_verifier):
        with pytest.raises(InputError, match="replay"):
            current_verifier.verify_order(late_order)
    with pytest.raises(InputError, match="trusts no key"):
        OrderVerifier(Settings()).verify_order(late_order)

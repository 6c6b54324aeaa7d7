"""How a server proves itself to a bucket."""

import pytest

from rig.waiting import until

SECRETS = ("AWS_SECRET_ACCESS_KEY", "GOOGLE_BEARER_TOKEN")


@pytest.mark.parametrize("kind", ["s3", "gcs-stand-in"], indirect=True)
def test_wrong_credentials_are_reported_and_uploads_wait_for_right_ones(start_server, own_store):
    wrong = {name: "not-the-secret" for name in SECRETS if name in own_store.env}
    server = start_server("--storage", own_store.url, env=own_store.env | wrong)
    actor = server.shared.cold_actor()
    actor.mark("kept")
    actor.suspend()
    error = until(lambda: actor.status.upload_error, "the upload to fail")
    assert own_store.url in error
    assert "not-the-secret" not in error
    assert not own_store.sizes()

    server.up_env |= own_store.env
    server.restart()
    actor.evict("REMOTE")
    assert actor.marks() == ["kept"] * 3


@pytest.mark.parametrize("kind", ["s3"], indirect=True)
def test_keys_can_come_from_an_aws_profile(start_server, own_store, tmp_path):
    given, file = own_store.env, tmp_path / "credentials"
    settings = [f"{name.lower()} = {value}" for name, value in given.items() if "ACCESS_KEY" in name]
    file.write_text("\n".join(["[work]", *settings]))
    env = {
        "AWS_SHARED_CREDENTIALS_FILE": str(file),
        "AWS_PROFILE": "work",
        # The second is where keys would be sought if the profile were overlooked.
        "AWS_ENDPOINT": given["AWS_ENDPOINT"],
        "AWS_METADATA_ENDPOINT": given["AWS_ENDPOINT"],
    }
    actor = start_server("--storage", own_store.url, env=env).shared.cold_actor()
    actor.resume()
    actor.suspend("SYNCHRONOUS")
    assert own_store.sizes()

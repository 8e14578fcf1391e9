import pytest


@pytest.fixture
def always_pays(monkeypatch):
    """Converted modules take our route wherever it is right, whatever the size and processor."""
    monkeypatch.setattr("torchnn.adopt.rules.ALWAYS_PAYS", True)


@pytest.fixture(params=["where it pays", "always"])
def either_route(request):
    if request.param == "always":
        request.getfixturevalue("always_pays")

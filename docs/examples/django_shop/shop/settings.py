import os

INSTALLED_APPS = ["outbox_relay.django", "shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ.get("PGDATABASE", "shop"),  # PGHOST, PGUSER and so on give the rest
        "ATOMIC_REQUESTS": True,  # each view runs in a transaction, and its events with it
    }
}
OUTBOX = {"ENCRYPTION_KEY": os.environ.get("OUTBOX_ENCRYPTION_KEY", "0" * 64)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "shop.urls"
SECRET_KEY = "only an example"

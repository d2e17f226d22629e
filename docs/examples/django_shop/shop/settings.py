import os

from psycopg.conninfo import conninfo_to_dict

_options = conninfo_to_dict(os.environ["OUTBOX_DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _options.pop("dbname"),
        "OPTIONS": _options,
        "ATOMIC_REQUESTS": True,  # each view runs in a transaction, and its events with it
    }
}
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
SECRET_KEY = "only an example"

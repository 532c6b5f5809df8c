"""``make .env``: fresh secrets for ``docker-compose.yaml``. It needs nothing installed."""

import secrets
import sys
from base64 import urlsafe_b64encode
from pathlib import Path


def new_secrets() -> dict[str, str]:
    # Hexadecimal, so that each can stand in a URL, in JSON and in a command as it is.
    return {
        "ADMIN_PASSWORD": secrets.token_hex(12),
        "MYSQL_PASSWORD": secrets.token_hex(24),
        "API_SECRET_KEY": secrets.token_hex(32),
        "JWT_SECRET": secrets.token_hex(64),
        "FERNET_KEY": urlsafe_b64encode(secrets.token_bytes(32)).decode(),
    }


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.touch(mode=0o600, exist_ok=False)
    path.write_text("".join(f"{name}={value}\n" for name, value in new_secrets().items()))

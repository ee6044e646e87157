"""Amazon MSK's IAM login is OAUTHBEARER, with a token that AWS's signer makes from the usual credentials."""

import time

from lakewright.config.kafka import KafkaSettings
from lakewright.errors import ConfigError
from lakewright.text import get_logger

try:
    from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
except ImportError:
    raise ConfigError("MSK's IAM login needs AWS's signer: pip install 'lakewright[msk]'.") from None

_log = get_logger(__name__)

_RETRY_SECONDS = 15


class IamLogin:
    """Making one signs a token, so that missing credentials are named at once."""

    def __init__(self, settings: KafkaSettings) -> None:
        if (region := settings.aws_region) is None:
            raise ConfigError("MSK's region is not known. Give `kafka` an `aws: {region: ...}`, or set AWS_REGION.")
        self._region, self._profile = region, settings.aws.profile
        self._token, _ = self._sign()

    @property
    def properties(self) -> dict[str, object]:
        return {"security.protocol": "SASL_SSL", "sasl.mechanisms": "OAUTHBEARER", "oauth_cb": self._renew}

    def _sign(self) -> tuple[str, float]:
        try:
            token, expiry_millis = MSKAuthTokenProvider.generate_auth_token_from_profile(self._region, self._profile)
        except Exception as error:  # with no credentials, the signer fails on a None
            raise ConfigError(
                f"no AWS credentials could be had for MSK's IAM login ({type(error).__name__}). "
                "Check `aws` under `kafka`, and the AWS_ variables."
            ) from None
        return token, expiry_millis / 1000

    def _renew(self, _: str | None) -> tuple[str, float]:
        """The client calls this on its own thread before a token expires, where an error would reach no one."""
        try:
            self._token, expiry = self._sign()
        except ConfigError as error:
            _log.warning("The last token is used for now, as %s", error)
            expiry = time.time() + _RETRY_SECONDS
        return self._token, expiry

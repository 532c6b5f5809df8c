"""Coded errors. A message names the value, the cause and the fix, and holds no password or payload."""


class DelayError(Exception):
    """Base of every error. The message starts with ``code``."""

    code = "DELAY_ERROR"

    @property
    def detail(self) -> str:
        """The message without its code."""
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class InvalidInput(DelayError):
    """Base of the mistakes in an argument, which no retry can mend."""


class InvalidDelayAmount(InvalidInput):
    code = "INVALID_DELAY_AMOUNT"


class InvalidDelayUnit(InvalidInput):
    code = "INVALID_DELAY_UNIT"


class InvalidExecutionTime(InvalidInput):
    code = "INVALID_EXECUTION_TIME"


class InvalidWindow(InvalidInput):
    code = "INVALID_WINDOW"


class InvalidData(InvalidInput):
    code = "INVALID_DATA"


class InvalidArgument(InvalidInput):
    code = "INVALID_ARGUMENT"


class MissingNextModule(InvalidInput):
    code = "MISSING_NEXT_MODULE"


class LedgerError(DelayError):
    """Base of the reasons why the ledger cannot be used."""


class LedgerUnavailable(LedgerError):
    code = "SCHEDULE_ERROR"


class MissingTable(LedgerError):
    code = "MISSING_TABLE"


class InvalidTableStructure(LedgerError):
    code = "INVALID_TABLE_STRUCTURE"


class InvalidConnection(LedgerError):
    code = "INVALID_CONNECTION"


class LedgerNotShared(LedgerError):
    code = "LEDGER_NOT_SHARED"


class DelayNotFound(DelayError):
    code = "DELAY_NOT_FOUND"


class DelayConflict(DelayError):
    """The delay has ended, is being started, or belongs to a newer try."""

    code = "DELAY_CONFLICT"


class HoldNotFound(DelayNotFound):
    code = "HOLD_NOT_FOUND"


class Forbidden(DelayError):
    code = "FORBIDDEN"


class MissingTargetDag(DelayError):
    code = "MISSING_TARGET_DAG"


class MissingDispatcher(DelayError):
    code = "MISSING_DISPATCHER"


class RunRefused(DelayError):
    code = "RUN_REFUSED"

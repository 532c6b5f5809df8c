"""The errors that users see, each with a code that ``docs/reference/errors.md`` lists.

A message names the value, the cause and the fix, and holds no password or payload.
"""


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


class StatementRefused(DelayError):
    """The ledger is up, and our SQL is wrong.

    It is not a ``LedgerError``, because a task waits until those have passed, and this one never would.
    """

    code = "STATEMENT_REFUSED"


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


def describe_error(error: BaseException) -> str:
    """Name any error in a way that is safe to store and to show.

    The text of most errors could quote a delay's data, so only their type is given. The errors that a changed
    Airflow causes speak of names in the code, and those names are what a reader needs.
    """
    if isinstance(error, DelayError):
        return str(error)
    if isinstance(error, ImportError | AttributeError | TypeError):
        first_line = str(error).partition("\n")[0]
        return f"{type(error).__name__}: {first_line:.200}"
    return type(error).__name__

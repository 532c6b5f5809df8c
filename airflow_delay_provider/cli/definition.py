"""The commands and their arguments. Every ``airflow`` command loads this, so it imports little."""

from airflow.cli.cli_config import ActionCommand, GroupCommand, lazy_load_command


def get_cli_commands() -> list[GroupCommand]:
    migrate = ActionCommand(
        name="migrate",
        help="Create or upgrade the ledger's tables",
        func=lazy_load_command("airflow_delay_provider.cli.commands.migrate"),
        args=(),
    )
    return [GroupCommand(name="delays", help="See and steer delays", subcommands=[migrate])]

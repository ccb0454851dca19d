"""Program entry point. Installs the signal handlers before any slow import."""

import gc

from mcu_det.cli.interrupts import handle_termination_signals


def main() -> None:
    gc.set_threshold(100_000)  # at the default of 2,000, collections take a tenth of imports and code generation
    with handle_termination_signals():
        from mcu_det.cli import main as command_line

        command_line.main()


if __name__ == "__main__":
    main()

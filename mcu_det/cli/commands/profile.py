"""The `mcu-det profile` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcu_det.boards import Board
from mcu_det.cli.application_options import LinePoints, add_tracking_options, load_tracked_model
from mcu_det.cli.camera_options import add_camera_options
from mcu_det.cli.firmware_options import board_option, describe_option
from mcu_det.converters.text import sanitize_text

if TYPE_CHECKING:
    from mcu_det.profiling.results import Profile

_NAME_WIDTH = 28
_SLOWEST_LAYER_COUNT = 10

_HELP = """\
Estimate the frame rate of MODEL with the compiled engine, and report cycles and memory per layer.

One frame runs on an emulated core, and the board's cycle model is applied to the executed instructions. Requires
neither a board nor Renode.
"""


@click.command("profile", help=_HELP, short_help="Estimate a model's frame rate, with cycles and memory per layer.")
@click.argument("model")
@board_option
@describe_option
@add_tracking_options
@click.option(
    "--photo", "image_path", type=Path, metavar="IMAGE", help="Input frame; decoding time grows with the object count."
)
@click.option("--html", type=Path, metavar="FILE", help="Also write an HTML report with layer and memory charts.")
@click.option("--layers", "shows_all_layers", is_flag=True, help="List every layer in order, not only the slowest.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--min-fps", type=click.FloatRange(0), metavar="FPS", help="Exit with 1 below this rate, or if it does not fit."
)
@add_camera_options
def run_command(
    model: str,
    board: Board,
    describe: Path | None,
    track: bool,
    lines: list[LinePoints],
    image_path: Path | None,
    html: Path | None,
    shows_all_layers: bool,
    as_json: bool,
    min_fps: float | None,
) -> None:
    from mcu_det.applications.application import Application
    from mcu_det.building.frame_buffers import select_camera_mode
    from mcu_det.cli.output_file import OutputFile
    from mcu_det.conversion.stored_models import compile_as_stored, find_stored_model
    from mcu_det.converters.errors import CheckFailedError
    from mcu_det.images import load_image
    from mcu_det.profiling.estimate import profile, profile_placements
    from mcu_det.profiling.html_report import render_page
    from mcu_det.support.progress import show_status

    html_output = html and OutputFile(html, signature='<meta name="generator" content="mcu-det profile">')
    with show_status("Profiling"):
        loaded_model = load_tracked_model(model, describe, track, lines)
        board = select_camera_mode(board, loaded_model)
        pixels = load_image(image_path) if image_path else None
        if isinstance(loaded_model, Application):
            result = profile(loaded_model, board, pixels)
        else:
            compiled, placement = compile_as_stored(loaded_model, find_stored_model(model), board)
            [result] = profile_placements(loaded_model, compiled, [placement], pixels)

    if html_output:
        title = click.format_filename(Path(model).absolute().name)
        html_output.write_text(render_page(result, board, title))
    click.echo(result.model_dump_json() if as_json else _format_profile(result, board, shows_all_layers))
    if not loaded_model.description.head:
        click.echo("note: the description has no [head], so decoding is not counted; add one with --describe", err=True)
    if result.shortfall:
        overflow_message = f"the model does not fit the {board.name}: {result.shortfall}"
        if min_fps is not None:
            raise CheckFailedError(overflow_message)
        click.echo(f"warning: {overflow_message}", err=True)
    if min_fps is not None and not result.estimated_fps >= min_fps:
        raise CheckFailedError(f"the estimated frame rate, {result.estimated_fps:.2f} fps, is below {min_fps:g}")


def _format_profile(result: Profile, board: Board, shows_all_layers: bool) -> str:
    from mcu_det.profiling import formatting

    stages = [f"{stage} {result.to_milliseconds(cycles):,.2f} ms" for stage, cycles in result.stage_cycles.items()]
    causes = [
        f"{formatting.CAUSE_LABELS[cause]} {share:.1%}"
        for cause, share in formatting.get_significant_causes(result).items()
    ]
    min_fps, max_fps = map(formatting.format_frame_rate, result.fps_range)
    fps = formatting.format_frame_rate(result.estimated_fps)
    ram_kib, flash_kib = map(formatting.format_kib, (result.ram_bytes, result.flash_bytes))
    return "\n".join(
        [
            f"Speed   {fps} fps ({min_fps} to {max_fps}) on the {result.board} at "
            f"{result.core_hz / 1e6:g} MHz: estimated, not measured on a board",
            f"Frame   {result.frame_cycles:,} cycles, {result.to_milliseconds(result.frame_cycles):,.2f} ms: "
            + ", ".join(stages),
            click.wrap_text(", ".join(causes), 110, "Time    ", " " * 8),
            f"Memory  {ram_kib} KiB of RAM, {flash_kib} KiB of flash; " + formatting.format_placement(result, board),
            *([f"Camera  {camera}"] if (camera := formatting.format_camera(result)) else []),
            f"Stack   {result.stack_bytes:,} bytes, measured on the emulated core, without interrupts",
            "Work    {:,} MACs and {:,} instructions, counted, for a {}x{} {} frame".format(
                result.macs, result.instructions, *result.frame_size, result.frame_format
            ),
            "",
            _format_layers(result, board, shows_all_layers),
        ]
    )


def _format_layers(result: Profile, board: Board, shows_all_layers: bool) -> str:
    from tabulate import tabulate

    from mcu_det.profiling import formatting

    rows = [
        [*cells, _shorten_layer_name(sanitize_text(name))]
        for *cells, name in formatting.format_layer_rows(result, board)
    ]
    heading = f"All {len(rows)} layers:"
    if not shows_all_layers:
        indices = sorted(range(len(rows)), key=lambda index: -result.layers[index].cycles)[:_SLOWEST_LAYER_COUNT]
        share = sum(result.layers[index].cycles for index in indices) / result.frame_cycles
        heading = f"The slowest {len(indices)} of {len(rows)} layers take {share:.0%} of the frame; --layers lists all:"
        rows = [rows[index] for index in indices]
    alignments = list(formatting.LAYER_COLUMNS.values()) if rows else None
    return f"{heading}\n{tabulate(rows, list(formatting.LAYER_COLUMNS), colalign=alignments, disable_numparse=True)}"


def _shorten_layer_name(name: str) -> str:
    """Truncate `name` to `_NAME_WIDTH` characters.

    Exporters append the names of fused layers after a `;`, and the distinguishing part of a name is its end.
    """
    name = name.partition(";")[0]
    return name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}"

"""Compares `auto` with the best fixed setting on the simulated H100. Run `python -m benchmarks.simulated`."""

import argparse

from tests.engine.speculative.simulator import H100_8B_1B, PLACEMENTS, tokens_per_second

FIXED = ("off", 1, 2, 3, 4, 6, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16, 64, 128, 256])
    parser.add_argument("--placement", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    arguments = parser.parse_args()
    print("| Draft | Clients | `auto`, tok/s | Best fixed setting | Speed-up over it | Speed-up over `off` |")
    for placement in arguments.placement:
        for clients in arguments.clients:
            speeds = {each: tokens_per_second(H100_8B_1B, placement, clients, each) for each in ("auto", *FIXED)}
            auto, best = speeds["auto"], max(FIXED, key=speeds.__getitem__)
            ratios = f"{auto / speeds[best]:.2f} | {auto / speeds['off']:.2f}"
            print(f"| {placement} | {clients} | {auto:,.0f} | {best} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

"""Declare the arguments and the help of `lowmem serve`."""

import argparse


def add_serve_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("studies", help="the folder of scans, or the http or https address of a DICOMweb archive")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    text = "the address to listen on; default: %(default)s, which no other computer can reach"
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help=text)
    text = "let the pages at this address use the server, such as a proxy or an OHIF elsewhere; repeat it for more"
    parser.add_argument("--allow-origin", action="append", default=[], metavar="URL", help=text)
    text = "give a flag of the app, as in --conf sam2 true, or one model's setting, as in --conf MODEL.overlap 0.5"
    parser.add_argument("--conf", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help=text)

"""List the server's routes on a page that needs no internet, and keep MONAI Label's Swagger page within reach."""

from lowmem_app.pages.frame import add_page
from lowmem_app.routes.threads import add_route


def serve_api_pages() -> None:
    from monailabel.app import app, custom_swagger_ui_html  # only a server has them

    add_page("/api", "api.html", lambda: {"paths": app.openapi()["paths"]})
    add_route("/swagger", custom_swagger_ui_html, methods=["GET"])

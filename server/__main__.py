from headway.cli import app

app(prog_name="headway")

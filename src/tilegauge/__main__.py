from tilegauge.cli.main import run

run()

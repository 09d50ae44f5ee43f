"""The `dlviz` command.

main -> run -> job: starts the command, with startup/ on its PYTHONPATH
                 each Python process that imports torch -> recording -> DIR/timelines/
            -> output: joins the timelines into DIR/report.html
"""

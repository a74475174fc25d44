from lensx.cli import main

main(prog_name="lensx")
